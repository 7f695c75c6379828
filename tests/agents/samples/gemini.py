from tests.agents.samples import Sample
from tests.support.gemini import make_home, transcript
from tests.support.transcripts import edit_lines


def make(user):
    home = make_home(user)
    return Sample(
        home,
        history=transcript(home),
        forget=lambda: edit_lines(transcript(home), lambda lines: lines[:-3]),
        logins=("oauth_creds.json", "gemini-credentials.json", "mcp-oauth-tokens.json", ".env"),
        outside=(user / "project",),
    )
