"""The real hub client against a hub of our own on loopback."""

import hashlib
import re
import subprocess
import sys

import huggingface_hub
import pytest

from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from slotwise.models import locate, locate_companion, locate_draft
from slotwise.models.header import read_header
from slotwise.models.names import Reference, choose, choose_companion, tag
from slotwise.models.source import FALLBACK, STARTER, STARTER_FILE
from tests.models.checkpoints import write_checkpoint
from tests.models.splitting import split_model

NAMES = [
    "README.md",
    "mmproj-F16.gguf",
    "m-BF16.gguf",
    "m-F16.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-Q4_K_M.gguf",
    "m.q4_k.gguf",
    "m-UD-Q5_K_XL.gguf",
    "m-mtp-NVFP4.gguf",
    "Q8_0/m-00002-of-00002.gguf",
    "Q8_0/m-00001-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        ("", "m-Q4_K_M.gguf"),
        ("f16", "m-F16.gguf"),
        ("Q4_K", "m.q4_k.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q5_K_XL", "m-UD-Q5_K_XL.gguf"),
        ("nvfp4", "m-mtp-NVFP4.gguf"),
        ("Q8_0", "Q8_0/m-00001-of-00002.gguf"),
    ],
)
def test_a_quant_picks_its_file(quant, expected):
    assert choose(Reference("a/b", quant), NAMES) == expected
    assert choose(Reference("a/b", tag(expected, NAMES)), NAMES) == expected


def test_without_a_quant_any_model_will_do():
    assert choose(Reference("a/b"), NAMES[:3]) == "m-BF16.gguf"


def test_a_wrong_quant_or_file_lists_the_right_ones():
    with pytest.raises(StartupError, match=r"a/b has no Q2_K; it has m-BF16\.gguf$"):
        choose(Reference("a/b", "Q2_K"), NAMES[:3])
    with pytest.raises(StartupError, match=r"a/b has no x\.gguf; it has m-BF16\.gguf$"):
        choose(Reference("a/b", file="x.gguf"), NAMES[:3])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a/b:Q4_K_M", Reference("a/b", "Q4_K_M")),
        ("hf.co/a/b.1:Q8_0", Reference("a/b.1", "Q8_0")),
        ("https://huggingface.co/a/b/", Reference("a/b")),
        ("https://huggingface.co/a/b/tree/main/Q8_0", Reference("a/b", "Q8_0")),
        ("https://huggingface.co/a/b?show_file_info=x%2Fm.gguf", Reference("a/b", "", "x/m.gguf")),
        ("https://huggingface.co/a/b/blob/v2/m.gguf", Reference("a/b", "", "m.gguf", "v2")),
        ("huggingface.co/a/b/resolve/main/m.gguf?download=true", Reference("a/b", "", "m.gguf")),
    ],
)
def test_a_model_is_named_as_cards_and_browsers_name_it(name, expected):
    assert Reference.parse(name) == expected


@pytest.mark.parametrize("name", ["a/b", "a/b:Q8_0", "https://huggingface.co/a/b"])
def test_a_repository_given_as_a_file_points_to_the_right_flag(name):
    with pytest.raises(StartupError, match=f"write -hf {name}$"):
        locate(Settings(model=name))


@pytest.mark.parametrize(
    ("model", "kind", "expected"),
    [
        ("m-Q4_K_M.gguf", "mmproj", "m.mmproj-Q8_0.gguf"),
        ("m-BF16.gguf", "mmproj", "mmproj-F16.gguf"),
        ("Q8_0/m-Q8_0-00001-of-00002.gguf", "mmproj", "Q8_0/mmproj-F32.gguf"),
        ("m-Q4_K_M.gguf", "mtp", "mtp-m-Q4_K_M.gguf"),
        ("m-Q4_K_M.gguf", "dflash", None),
    ],
)
def test_a_companion_is_the_nearest_in_folder_and_width(model, kind, expected):
    names = [*NAMES, "m.mmproj-Q8_0.gguf", "Q8_0/mmproj-F32.gguf"]
    names += ["mtp-m-Q4_0.gguf", "mtp-m-Q4_K_M.gguf"]
    assert choose_companion(Reference("a/b", file=model), names, kind) == expected


def test_a_companion_comes_from_the_commit_of_its_model(hub, dense_model, draft_model):
    hub.publish("a/b", "m-Q8_0.gguf", dense_model)
    hub.publish("a/b", "mtp-m.gguf", draft_model)
    settings = Settings(hf_repo="a/b")
    model = locate(settings)
    hub.publish("a/b", "mtp-m.gguf", dense_model)
    head = locate_companion(settings, model, "mtp")
    assert (head.parent, head.read_bytes()) == (model.parent, draft_model.read_bytes())
    assert locate_companion(Settings(hf_repo="a/b", offline=True), model, "mtp") == head
    assert locate_companion(settings, model, "mmproj") is None
    assert locate_companion(Settings(model=model), model, "mtp") is None


def test_drafters_are_found_by_their_kind(hub, draft_model):
    for name in "m-Q8_0.gguf", "mtp-m.gguf", "eagle3-m.gguf":
        hub.publish("a/b", name, draft_model)
    model = locate(Settings(hf_repo="a/b"))

    def found(**given):
        return (path := locate_draft(Settings(**given), model)) and path.name

    assert found(hf_repo="a/b") is found(hf_repo="a/b", spec_type="draft-dflash") is None
    assert found(hf_repo="a/b", spec_type="draft-eagle3") == "eagle3-m.gguf"
    assert found(spec_draft_hf="a/b") == "mtp-m.gguf"
    assert found(spec_draft_hf="a/b", spec_draft_model="eagle3-m.gguf") == "eagle3-m.gguf"
    assert found(spec_draft_hf="a/b", spec_type="draft-simple") == "m-Q8_0.gguf"


def test_only_a_changed_file_is_downloaded_again(hub, dense_model, draft_model, tmp_path, capfd):
    settings = Settings(hf_repo="a/b")
    hub.publish("a/b", "m.gguf", dense_model)
    locate(settings)
    hub.publish("a/b", "README.md", draft_model)
    path = locate(settings)
    assert hub.downloads == ["m.gguf"]
    cached = huggingface_hub.try_to_load_from_cache("a/b", "m.gguf", tmp_path / "cache")
    assert cached == str(path)

    hub.publish("a/b", "m.gguf", draft_model)
    hub.damages = True
    assert locate(settings) == path
    assert "arrived damaged; try again; using the copy" in capfd.readouterr().err
    assert len(list(tmp_path.glob("cache/*/blobs/*"))) == 1


@pytest.mark.parametrize("ranges", [True, False], ids=["ranges", "a mirror without"])
def test_what_llama_server_began_is_finished(hub, draft_model, tmp_path, monkeypatch, ranges):
    data = hub.publish("a/b", "m.gguf", draft_model).read_bytes()
    hub.takes_ranges, hub.drops = ranges, 1
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    monkeypatch.setenv("MODEL_ENDPOINT", f"http://127.0.0.1:{hub.server_port}/")
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}/not/this/one")
    blob = tmp_path / "llama/models--a--b/blobs" / hashlib.sha256(data).hexdigest()
    blob.parent.mkdir(parents=True)
    blob.with_suffix(".downloadInProgress").write_bytes(data[:1000])
    for stale in f"{'0' * 64}.downloadInProgress", f"{'0' * 64}.1234.incomplete":
        blob.with_name(stale).touch()
    assert locate(Settings(hf_repo="a/b")).resolve() == blob
    assert (blob.read_bytes(), list(blob.parent.iterdir())) == (data, [blob])
    assert [start for start, _ in hub.ranges] == [1000, (len(data) + 1000 * ranges) // 2]


def test_a_split_model_is_downloaded_and_then_works_without_the_hub(hub, dense_model):
    other = hub.publish("a/b", "m-F16.gguf", dense_model)
    files = split_model(dense_model, other.with_name("m-Q8_0.gguf"))
    path = locate(Settings(hf_repo="a/b:q8_0", hf_token="hf_test"))
    assert path.read_bytes() == files[0].read_bytes()
    assert hub.downloads == [file.name for file in files]
    keys = {request.headers["Authorization"] for request in hub.requests if "a/b" in request.path}
    assert keys == {"Bearer hf_test"}

    hub.requests.clear()
    assert locate_draft(Settings(spec_draft_hf="a/b", offline=True), path) == path
    assert hub.requests == []

    hub.shutdown()
    hub.server_close()
    assert locate(Settings(hf_repo="a/b", hf_file=files[0].name)) == path
    with pytest.raises(StartupError, match="a/b:F16 is not downloaded, and the hub cannot be"):
        locate(Settings(hf_repo="a/b:F16"))


def test_another_architecture_is_refused_before_its_weights_are_downloaded(hub):
    write_checkpoint(hub.root / "a/b", architectures=["Qwen3ForCausalLM"])
    with pytest.raises(StartupError, match=r"a/b has no GGUF file.*Qwen3ForCausalLM.*-GGUF"):
        locate(Settings(hf_repo="a/b"))
    assert hub.downloads == ["config.json"]


def test_the_starter_falls_back_in_one_line_to_a_model_that_is_converted_once(hub, caplog):
    write_checkpoint(hub.root / FALLBACK)
    path = locate(Settings())
    assert read_header(path).metadata["general.name"] == "SmolLM2-360M-Instruct"
    (line,) = caplog.messages
    assert re.fullmatch(f".*{STARTER}.*no such repository.*{FALLBACK}", line)

    written = path.stat().st_mtime_ns
    assert locate(Settings(hf_repo=FALLBACK, offline=True)).stat().st_mtime_ns == written


def test_the_caller_never_imports_the_hub_client(hub, draft_model):
    hub.publish(STARTER, STARTER_FILE, draft_model)
    script = """if True:
        import sys
        from slotwise.core.settings import Settings
        from slotwise.models import locate
        print(locate(Settings()).name, "huggingface_hub" in sys.modules)"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == [STARTER_FILE, "False"]
