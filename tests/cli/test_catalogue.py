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


def test_a_subfolder_has_a_model_with_its_projector_and_drafter(caplog):
    sizes = {"adapter": 1, "imatrix": 1, "qwen": 2, "MMPROJ-f16": 3, "eagle3-qwen": 3}
    sizes = {f"one/{name}": size for name, size in sizes.items()}
    for name, size in (sizes | {"split/a": 2, "split/b-00001-of-00002": 1}).items():
        Path("m", name).parent.mkdir(parents=True, exist_ok=True)
        Path("m", f"{name}.gguf").write_bytes(bytes(size))
    one, split = (it.settings for it in read("", "--models-dir", "m").values())
    files = one.model, one.mmproj, one.spec_draft_model, split.model
    assert [it.stem for it in files] == ["qwen", "MMPROJ-f16", "eagle3-qwen", "b-00001-of-00002"]
    assert "adapter.gguf is used only if" in caplog.text


def test_in_toml_a_name_may_have_dots_and_a_value_may_be_a_table(caplog):
    text = """\
chat_template_kwargs = { a = 1 }
[qwen3.5]
m = "a"
[llama-3.1-8b]
m = "b"
keep = 2
[llama-3.1-8b.chat-template-kwargs]
a = 2
[embedding]
m = "c"
"""
    specs = read(text, name="models.toml")
    found = {name: it.settings.chat_template_kwargs["a"] for name, it in specs.items()}
    assert found == {"qwen3.5": 1, "llama-3.1-8b": 2, "embedding": 1}
    assert "line 6: keep has no effect" in caplog.text


def test_a_section_cannot_shrink_the_disk_cache_that_all_share(caplog):
    sections = ["cache-disk = 1", "cache-disk = 0", "cache-disk = 2\ncache-dir = own"]
    text = "".join(f"[m{n}]\nm = a\n{keys}\n" for n, keys in enumerate(sections))
    specs = read(f"{text}[*]\ncache-disk = 99")
    assert [it.settings.cache_disk for it in specs.values()] == [99, 0, 2]
    assert "line 3: cache-disk has no effect without cache-dir" in caplog.text


def test_what_has_no_effect_gets_a_note(caplog):
    assert list(read("[a]\nm = a\nport = 1\nkeep = 2\nmlock =\n[gone]\nc = 1")) == ["a"]
    assert "line 5: mlock has no effect: it has no value" in caplog.text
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
