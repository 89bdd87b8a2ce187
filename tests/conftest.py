import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.support.hub import Hub
from tests.support.random_models import write_dense, write_hybrid, write_sliding
from tests.support.random_projectors import write_gemma_projector, write_qwen_projector
from tests.support.scripted_model import write_scripted

ROOT = Path(__file__).parent.parent

# Under nohup or in a background job these are ignored, and the servers would inherit that.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def llama_source():
    """llama.cpp's tree, for its real chat templates and vocabularies."""
    command = [sys.executable, ROOT / "scripts" / "backend.py", "source"]
    folder = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return Path(folder.strip()) / "vendor" / "llama.cpp"


@pytest.fixture(scope="session")
def real_template(llama_source):
    """The text of one of llama.cpp's chat templates, by name."""
    folder = llama_source / "models" / "templates"
    return lambda name: (folder / f"{name}.jinja").read_text(encoding="utf-8")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def hybrid_model(model_folder):
    return write_hybrid(model_folder / "hybrid.gguf")


@pytest.fixture(scope="session")
def moe_model(model_folder):
    return write_hybrid(model_folder / "moe.gguf", experts=8, ff=64)


@pytest.fixture(scope="session")
def dense_model(model_folder):
    return write_dense(model_folder / "dense.gguf")


@pytest.fixture(scope="session")
def swa_model(model_folder):
    return write_sliding(model_folder / "swa.gguf")


@pytest.fixture(scope="session")
def draft_model(model_folder):
    """Drafts for any of the random models above, and is right part of the time."""
    return write_dense(model_folder / "draft.gguf", layers=1, bigram=12)


@pytest.fixture(scope="session")
def projector(model_folder):
    return write_qwen_projector(model_folder / "mmproj-qwen.gguf")


@pytest.fixture(scope="session")
def gemma_projector(model_folder):
    return write_gemma_projector(model_folder / "mmproj-gemma.gguf")


@pytest.fixture(scope="session")
def smol_model():
    """A real model. Its logits vary with the shape of a batch, so never compare its text."""
    from slotwise.core.settings import Settings
    from slotwise.models import locate

    return locate(Settings(hf_repo="HuggingFaceTB/SmolLM2-135M-Instruct"))


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory, real_template):
    """Writes models that follow a script. `template` is a real template's name, or Jinja text."""

    def write(script, template="Qwen3.5-4B", **special_tokens):
        text = template if "{" in template else real_template(template)
        path = tmp_path_factory.mktemp("scripted") / "scripted.gguf"
        return write_scripted(path, script, text, **special_tokens)

    return write


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub and empty caches, for this process and those that it starts."""
    with Hub(tmp_path / "hub") as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for name in "HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME":
            monkeypatch.setenv(name, str(tmp_path / "cache"))
        for name in "HF_TOKEN", "HF_HUB_OFFLINE", "LLAMA_CACHE", "MODEL_ENDPOINT":
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
