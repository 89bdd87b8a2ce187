from pathlib import Path

from slotwise.cli import reference
from slotwise.cli.options import options
from slotwise.core.settings import Settings


def test_the_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "flags.md"
    assert page.read_text() == reference.page() + "\n", "run `make flags`"


def test_help_shows_every_flag():
    words = reference.help_text(Settings, "serve").replace(",", " ").split()
    assert {name for option in options(Settings) for name in option.names} <= set(words)
