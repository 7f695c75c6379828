from tests.agents.samples import Sample
from tests.support.transcripts import Home, edit_lines


def make(user):
    home = Home.make("codex", user)
    return Sample(
        home.path,
        history=home.newer,
        forget=lambda: edit_lines(home.newer, lambda lines: lines[:-2]),
        logins=("auth.json", ".env"),
        outside=(home.project,),
    )
