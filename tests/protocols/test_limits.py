import re

from slotwise.protocols import limits
from tests.conftest import ROOT

UNITS = {"": 1, " KiB": 1 << 10, " MiB": 1 << 20}


def test_the_manual_states_every_limit():
    manual = (ROOT / "docs/security.md").read_text()
    rows = re.findall(r"\| ([\d,]+)( [KM]iB)? \|.*\| `([A-Z_]+)` \|", manual)
    stated = {name: int(number.replace(",", "")) * UNITS[unit] for number, unit, name in rows}
    assert stated == {name: value for name, value in vars(limits).items() if name.isupper()}
