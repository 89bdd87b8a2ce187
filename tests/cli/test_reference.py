from pathlib import Path

import pytest

from slotwise.cli import commands, reference
from slotwise.cli.options import options
from slotwise.core.settings import Settings


def test_the_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "flags.md"
    assert page.read_text() == reference.page() + "\n", "run `make flags`"


def test_help_shows_every_flag():
    words = reference.help_text(Settings, "serve").replace(",", " ").split()
    assert {name for option in options(Settings) for name in option.names} <= set(words)


@pytest.mark.parametrize("command", sorted({*commands.names()} - {"serve"}))
def test_a_commands_help_is_short_and_needs_no_operand(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        commands.load(command).run(["--help"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith(f"Usage: slotwise {command} ")
    assert len(lines) < 70
