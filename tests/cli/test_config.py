from pathlib import Path

import pytest

from slotwise.cli.parse import parse
from slotwise.cli.sources import presets
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings

CONFIG = """\
# A comment: café
model = "models/m.gguf"
slot-save-path = "~/slots"
ctx_size = 64
temp = 0.5
ngl = "all"
no-mmap = true
flash-attn = true
alias = ["a", "b"]
tensor-split = [3, 1]

[chat-template-kwargs]
enable_thinking = false
"""


@pytest.fixture
def read(tmp_path):
    def read(content, *words, **environment):
        path = tmp_path / "c.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return parse(Settings, [*words, "--config", str(path)], environment).settings

    return read


@pytest.mark.parametrize(
    "content",
    [
        CONFIG,
        CONFIG.encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        CONFIG.replace("\n", "\r\n"),
        CONFIG.replace("\n", " \t\n  "),
    ],
    ids=["plain", "bom", "utf-16", "crlf", "spaces"],
)
def test_a_file_as_any_editor_saves_it(read, tmp_path, content):
    assert read(content).model_dump(exclude_defaults=True) == {
        "model": tmp_path / "models/m.gguf",
        "slot_save_path": Path.home() / "slots",
        "ctx_size": 64,
        "temperature": 0.5,
        "n_gpu_layers": -1,
        "mmap": False,
        "flash_attn": "on",
        "alias": ("a", "b"),
        "tensor_split": (3, 1),
        "chat_template_kwargs": {"enable_thinking": False},
    }


def test_flags_and_variables_beat_the_file(read):
    settings = read(CONFIG, "-a", "c", "-hf", "a/b", LLAMA_ARG_CTX_SIZE="8")
    assert (settings.alias, settings.ctx_size, settings.temperature) == (("c",), 8, 0.5)
    assert (settings.model, settings.hf_repo) == (None, "a/b")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port = 1\nctx-sise = 8", "line 2: ctx-sise is not a setting; did you mean ctx-size?"),
        ("\n\n 'port' = 70000", "line 3: port 70000: should be less than or equal to 65535"),
        ("\nmlock = 'maybe'", "line 2: mlock: expected true or false"),
        ("\nctx-size = true", "line 2: ctx-size: expected a value, not true or false"),
        ("\nmodel = m.gguf", "line 2"),
        ("\nport =\xa01", "line 2, column 7)"),
        ("alias = \u201ca\u201d", "line 1, column 9"),
        ("\n[server]\nport = 1", "line 2: server is not a setting; keys go under no [heading]"),
        ("\nmodel-url = 'a'", "line 2: model-url is not supported"),
        ("config = 'other'", "line 1: config is not a setting"),
        ("\n\n# caf\xe9".encode("latin-1"), "line 3: not UTF-8 text"),
    ],
)
def test_a_mistake_names_its_line(read, content, message):
    with pytest.raises(StartupError) as error:
        read(content)
    assert "c.toml" in str(error.value)
    assert message in str(error.value)


def test_a_bad_key_is_not_shown(read):
    with pytest.raises(StartupError, match="line 1: api-key: ") as error:
        read("api-key = 31337")
    assert "31337" not in str(error.value)


@pytest.mark.parametrize("name", presets())
def test_a_preset_is_found_by_name_and_yields_to_a_later_file(read, name):
    preset = parse(Settings, ["--preset", name], {})
    assert preset.settings.hf_repo
    assert preset.notes == []
    settings = read("model = '/m.gguf'", "--preset", name)
    assert (settings.model, settings.hf_repo, settings.hf_file) == (Path("/m.gguf"), None, None)
    assert settings.ctx_size == preset.settings.ctx_size


@pytest.mark.parametrize(
    ("file", "line", "expected"),
    [
        ("cpu-moe = true", "-ncmoe 12", {"n_cpu_moe": 12}),
        ("rope-scale = 4", "--rope-freq-scale 0.5", {"rope_freq_scale": 0.5}),
        ("chat-template-file = 'mine'", "--chat-template chatml", {"chat_template": "chatml"}),
        ("grammar-file = 'mine'", "-j {}", {"json_schema": {}}),
        ("load-mode = 'mmap'", "--no-mmap", {"mmap": False}),
        ("no-mmap = true\nmlock = true", "-lm dio", {"load_mode": "dio"}),
        ("no-mmap = true", "--mlock", {"mmap": False, "mlock": True}),
        ("hf = 'a/b'\nhff = 'one'", "-hf c/d", {"hf_repo": "c/d"}),
        ("hf = 'a/b'\nhff = 'one'", "-hff two", {"hf_repo": "a/b", "hf_file": "two"}),
    ],
)
def test_a_flag_replaces_a_files_way_to_say_the_same_thing(read, file, line, expected):
    assert read(file, *line.split()).model_dump(exclude_defaults=True) == expected


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(StartupError, match=r"neither a file nor a preset .*qwen3\.6-35b-a3b-16gb"):
        parse(Settings, ["--config", "qwen"], {})
