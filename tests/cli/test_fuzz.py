"""Any flags, variables and config files are refused, or reach the worker unchanged."""

import json
from contextlib import suppress

import pytest

from slotwise.cli.options import flags, variables
from slotwise.cli.parse import parse
from slotwise.cli.sources import presets
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from tests.support.fuzzing import JSON_VALUES, fuzz, spliced

FLAGS, VARIABLES = list(flags(Settings)), list(variables(Settings))
WORDS = [
    *("0", "1", "-1", "0.5", "1e99", "1e999", "nan", "-inf", "4294967296", "9" * 5000, "²", "٣"),
    *("auto", "none", "on", "all", "f16", "a=b", "a=CPU", "k=int:1", "k=float:nan", "k=str:"),
    *("1-inf", "1+2", "1,2", "1/2", "a:1", "[::1]:1", "{}", '{"a": NaN}', '{"a": "\\ud800"}'),
    *("[" * 5000, '{"a":' * 300 + "1" + "}" * 300, "~x", "~", ".", "a" * 5000, "\udcff", "é"),
    *("", " ", "\n", ",", ";", "=", "-", "--", "\\", "("),
]
TOML = [
    *map(json.dumps, [*JSON_VALUES, *WORDS, *([word] for word in WORDS)]),
    *("nan", "inf", "9" * 5000, "1979-05-27", "07:32:00", "{a = 1979-05-27}", "{a = nan}"),
    *("[[1, nan]]", '[["a", 1]]', '[["a", [1]]]', "[{}]", "[" * 5000),
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def word(chance):
    return "".join(chance.choices(WORDS, k=chance.choice([1, 1, 1, 2, 3])))


def check(words, environment):
    try:
        settings = parse(Settings, words, environment).settings
    except StartupError as error:
        assert "\n" not in str(error) or "\n" in "".join([*words, *environment.values()])
        return
    sent = Settings.model_validate_json(settings.model_dump_json())
    assert sent.model_dump() == settings.model_dump()
    assert sent.sampling({}) == settings.sampling({})
    for read_files in (settings.constraint, settings.api_keys):
        with suppress(StartupError):
            read_files()


def test_any_command_line():
    def case(chance):
        words = []
        for flag in chance.choices(FLAGS, k=chance.choice([1, 1, 2, 3])):
            value = word(chance)
            words += chance.choice([[flag], [flag, value], [f"{flag}={value}"]])
        check(words, {})

    fuzz(case, 300)


def test_any_variable():
    fuzz(lambda chance: check([], {chance.choice(VARIABLES): word(chance)}), 200)


def test_any_config_file(tmp_path):
    texts = [path.read_text() for path in presets().values()]

    def case(chance):
        if chance.random() < 0.2:
            text = spliced(chance, chance.choice(texts), [*TOML, *"\n\"'=[]#.\0"])
        else:
            text = f"{chance.choice(FLAGS).lstrip('-')} = {chance.choice(TOML)}"
        (tmp_path / "a.toml").write_text(text, chance.choice(["utf-8", "utf-8-sig", "utf-16"]))
        check(["--config", "a.toml"], {})

    fuzz(case, 300)


@pytest.mark.parametrize(
    "line, cause",
    [
        ('api-key-file = "a\\u0000b"', "api-key-file.*NUL"),
        ('log-file = "a\\u0000b"', "log-file.*NUL"),
        ("logit-bias = [[1, nan]]", "logit-bias.*must be a number"),
        ('logit-bias = "1+1e99"', "logit-bias.*below 1e38"),
    ],
)
def test_a_value_that_would_fail_later_is_refused_at_once(tmp_path, line, cause):
    (tmp_path / "a.toml").write_text(line)
    with pytest.raises(StartupError, match=cause):
        parse(Settings, ["--config", "a.toml"], {})
