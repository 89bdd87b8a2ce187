"""Our flags against the list that llama.cpp generates from its own parser."""

import re
from collections import Counter
from typing import NamedTuple

import pytest

from slotwise.cli.options import GeneralFlags, flags, options, variables
from slotwise.cli.unsupported import UNSUPPORTED
from slotwise.core.settings import Settings


class Row(NamedTuple):
    names: list[str]
    takes_value: bool
    variable: str | None


@pytest.fixture(scope="module")
def rows(llama_source):
    page = (llama_source / "tools/server/README.md").read_text()
    table = page[page.index("HELP_START") : page.index("HELP_END")]
    rows = []
    for usage, meaning in re.findall(r"^\| `(-.*?)` \| (.*)", table, re.MULTILINE):
        names, value = re.fullmatch(r"((?:-\S+, )*-\S+) ?(.*)", usage).groups()
        variable = re.search(r"env: (LLAMA\w+|HF_TOKEN)", meaning)
        rows.append(Row(names.split(", "), bool(value), variable and variable[1]))
    assert len(rows) > 250
    return rows


def test_every_flag_works_or_is_noted_or_refused(rows):
    ours = flags(Settings)
    assert [name for row in rows for name in row.names if name not in ours] == []


def test_a_flag_takes_a_value_here_if_it_does_there(rows):
    ours = flags(Settings)
    for row in rows:
        for name in row.names:
            assert ours[name].option.takes_value == row.takes_value, name


def test_spellings_of_one_flag_stay_one_flag(rows):
    ours = flags(Settings)
    for row in rows:
        for negative in True, False:
            names = [name for name in row.names if bool(re.match("--?no-", name)) == negative]
            assert len({id(getattr(o := ours[n].option, "flag", o)) for n in names}) <= 1, names


def test_every_variable_sets_its_flag(rows):
    by_flag, by_variable = flags(Settings), variables(Settings)
    for row in rows:
        if row.variable:
            assert row.names[0] in by_variable[row.variable].option.names, row.variable
            assert by_variable[row.variable].negated == by_flag[row.names[0]].negated


def test_no_spelling_has_two_meanings():
    own = options(GeneralFlags) + options(Settings)
    names = [name for option in own for name in option.names + option.negations + option.variables]
    names += [name for flag in UNSUPPORTED for name in flag.names + flag.variables]
    assert [name for name, count in Counter(names).items() if count > 1] == []


def test_every_setting_has_a_flag():
    assert {option.field for option in options(Settings)} == set(Settings.model_fields)
