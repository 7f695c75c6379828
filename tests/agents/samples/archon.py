from tests.agents.samples import Sample
from tests.support.archon import Home
from tests.support.transcripts import edit_lines


def make(user):
    home = Home(user)
    transcript = home.add_run()
    return Sample(
        home.path,
        history=home.database,
        forget=lambda: edit_lines(transcript, lambda lines: lines[:-2]),
        logins=(".env", "credential-key"),
        outside=(home.repository,),
    )
