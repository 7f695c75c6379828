"""On a terminal, lines break between words, and a suggested command can still be pasted."""

import shlex
import termios

import pytest
from hypothesis import given
from hypothesis import strategies as st

from manifests.base.text import command
from manifests.base.wrapping import columns_of, wrap
from runsync._cli.main import cli as group
from tests.support import cli

WIDTH = 40
words = st.lists(st.text("ab/-", min_size=1, max_size=WIDTH), min_size=1, max_size=12)


def rows(text, width=WIDTH):
    """The screen, on which the terminal breaks a long line wherever the row ends."""
    return [
        line[at : at + width] for line in text.splitlines() for at in range(0, len(line), width)
    ]


@given(words, words)
def test_no_word_that_fits_a_row_is_broken(prose, arguments):
    text = f"  {' '.join(prose)}: {command('runsync', 'ls', *arguments)}"
    fits = [word for word in text.split() if len(word) <= WIDTH]
    on_screen = iter(word for row in rows("".join(wrap(text, WIDTH))) for word in row.split())
    assert all(word in on_screen for word in fits)


@pytest.mark.parametrize("name", group.list_commands(None))
def test_every_command_is_known_as_one(name):
    assert "\n" not in "".join(wrap(f"runsync {name}{' word' * 20}", WIDTH))


@given(words, st.lists(st.text("a '\"$", max_size=50), min_size=1, max_size=6))
def test_a_command_stays_one_line_with_the_same_words(prose, arguments):
    suggested = command("runsync", "pull", *arguments)
    last = "".join(wrap(f"It's {' '.join(prose)}: {suggested}", WIDTH)).splitlines()[-1]
    assert shlex.split(last[last.index("runsync") :]) == shlex.split(suggested)


def test_wide_letters_take_two_columns():
    assert max(map(columns_of, "".join(wrap("会話の記録 " * 9, WIDTH)).splitlines())) <= WIDTH


def test_a_terminal_is_wrapped_and_a_pipe_is_not(run):
    name = "a name with spaces 0b1c2d3e-4f50-6172-8394-a5b6c7d8e9f0-and-still-more.db"
    (run / name).write_bytes((run / "session.db").read_bytes()[:5000])
    piped = cli.runsync("check", run, code=1).stdout
    (finding,) = (line for line in piped.splitlines() if name in line)
    assert finding.startswith("  blocks: ")
    assert finding.endswith("]")
    resize = ["sh", "-c", 'read go; exec "$@"', "sh"]
    with cli.Terminal([*resize, *cli.command_line("check", run)], {"NO_COLOR": "1"}) as terminal:
        termios.tcsetwinsize(terminal.master, (24, 80))
        terminal.type(b"\n")
        assert terminal.finish() == 1
    shown = terminal.screen.decode()
    assert shown.split() == piped.split()
    assert any(name in row for row in rows(shown, 80))
