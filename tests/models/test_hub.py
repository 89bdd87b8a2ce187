"""The real hub client against a hub of our own on loopback."""

import re
import subprocess
import sys

import pytest

from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from slotwise.models import locate, locate_draft
from slotwise.models.header import read_header
from slotwise.models.hub import choose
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
    assert choose("a/b", NAMES, None, quant) == expected


def test_without_a_quant_any_model_will_do():
    assert choose("a/b", NAMES[:3], None, "") == "m-BF16.gguf"


def test_a_wrong_quant_or_file_lists_the_right_ones():
    with pytest.raises(StartupError, match=r"a/b has no Q2_K; it has m-BF16\.gguf$"):
        choose("a/b", NAMES[:3], None, "Q2_K")
    with pytest.raises(StartupError, match=r"a/b has no x\.gguf; it has m-BF16\.gguf$"):
        choose("a/b", NAMES[:3], "x.gguf", "")


def test_a_split_model_is_downloaded_and_then_works_without_the_hub(hub, dense_model):
    other = hub.publish("a/b", "m-F16.gguf", dense_model)
    files = split_model(dense_model, other.with_name("m-Q8_0.gguf"))
    path = locate(Settings(hf_repo="a/b:q8_0", hf_token="hf_test"))
    assert path.read_bytes() == files[0].read_bytes()
    assert hub.downloads == [file.name for file in files]
    keys = {request.headers["Authorization"] for request in hub.requests if "a/b" in request.path}
    assert keys == {"Bearer hf_test"}

    hub.requests.clear()
    assert locate_draft(Settings(spec_draft_hf="a/b", offline=True)) == path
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
