"""--models-dir and --models-preset, from the files to each model's settings."""

from pathlib import Path

import pytest

from slotwise.cli.catalogue import catalogue
from slotwise.cli.parse import parse
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings

INI = """\
version = 1
; for every model
[*]
c = 8192
n-gpu-layers = 8   # inline
jinja = true

  [ small ]  ; a heading
  m = ./small.gguf
LLAMA_ARG_CTX_SIZE=4096
no-mmap = on
alias = "haiku, mini"  ; quoted
chat-template-kwargs = {"a": "b = c"}
load-on-startup = 1
cache-ram = 100
temp = 1
temp = 0.5

[org/Model-GGUF:Q4_K_M]
"""
TOML = """\
c = 8192
n-gpu-layers = 8
[small]
model = "small.gguf"
ctx_size = 4096
mmap = false
alias = ["haiku", "mini"]
chat-template-kwargs = { a = "b = c" }
load-on-startup = true
cache-ram = 100
temp = 0.5
["org/Model-GGUF:Q4_K_M"]
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text, *words, name="models.ini", environment=None):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    parsed = parse(Settings, ["--models-preset", name, *words], environment or {})
    return {spec.name: spec for spec in catalogue(parsed)}


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("models.ini", INI),
        ("models.ini", INI.replace("\n", "\r\n").encode("utf-8-sig")),
        ("models.ini", INI.replace("\n", " \r\n").rstrip().encode("utf-16")),
        ("models.toml", TOML),
    ],
)
def test_a_preset_as_people_write_it(name, data, caplog):
    small, download = read(data, name=name).values()
    given = small.settings
    assert (given.model, given.ctx_size, given.n_gpu_layers) == (Path("small.gguf"), 4096, 8)
    assert (given.mmap, given.temperature, given.alias) == (False, 0.5, ("small", "haiku", "mini"))
    assert given.chat_template_kwargs == {"a": "b = c"}
    assert (small.load_on_startup, small.shares_ram, download.shares_ram) == (True, False, True)
    assert (download.settings.hf_repo, download.settings.ctx_size) == (download.name, 8192)
    assert not caplog.text


def test_the_command_line_beats_a_section_which_beats_variables():
    environment = {"LLAMA_ARG_N_GPU_LAYERS": "1", "LLAMA_ARG_TOP_K": "2"}
    given = read(INI, "-c", "64", environment=environment)["small"].settings
    assert (given.ctx_size, given.n_gpu_layers, given.top_k) == (64, 8, 2)


def test_the_model_of_the_command_line_comes_first_and_keeps_its_own_flags():
    specs = read(INI, "-m", "main.gguf", "-md", "draft.gguf", "--tags", "big")
    assert list(specs) == ["main", "small", "org/Model-GGUF:Q4_K_M"]
    assert [it.settings.spec_draft_model for it in specs.values()] == [
        Path("draft.gguf"),
        None,
        None,
    ]


def test_a_section_can_build_on_a_config():
    (spec,) = read("[big]\npreset = qwen3.6-35b-a3b-16gb\nc = 99").values()
    assert spec.settings.hf_repo and spec.settings.ctx_size == 99


def test_a_folder_has_a_model_for_each_file_and_subfolder():
    names = ["a.gguf", "._a.gguf", "mmproj-a.gguf", "mtp-a.gguf", "notes.txt", "empty/x.txt"]
    names += [f"{it}-0000{n}-of-00002.gguf" for it in ("s", "big/w") for n in (1, 2)]
    for name in names:
        Path("m", name).parent.mkdir(parents=True, exist_ok=True)
        Path("m", name).touch()
    specs = read("[s]\nc = 64", "--models-dir", "m")
    assert {name: str(it.settings.model) for name, it in specs.items()} == {
        "s": "m/s-00001-of-00002.gguf",
        "a": "m/a.gguf",
        "big": "m/big/w-00001-of-00002.gguf",
    }
    assert [it.settings.ctx_size for it in specs.values()] == [64, None, None]


def test_what_has_no_effect_gets_a_note(caplog):
    assert list(read("[a]\nm = a\nport = 1\nkeep = 2\n[gone]\nc = 1")) == ["a"]
    for note in "line 3: port has no effect", "line 4: keep has no effect", "[gone] is left out":
        assert note in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[a]\nm = a\nctx-sise = 1", "line 3: ctx-sise is not a setting; did you mean ctx-size"),
        ("[a]\nm = a\nc = many", "line 3: c 'many'"),
        ("[a\nm = a", "line 1: expected"),
        ("[a]\nm = a\nmlock", "line 3: expected"),
        ("[a]\nm = a\n[b]\nm = b\nalias = a", "a and b are both named a"),
        ("[*]\nload-on-startup = 1\n[a]\nm = a\n[b]\nm = b", "--models-max is 1"),
    ],
)
def test_a_mistake_is_named_with_its_line(text, cause):
    with pytest.raises(StartupError, match=cause):
        read(text, "--models-max", "1")
