"""The offer of a prebuilt wheel, with real pip and a mock of the makers' index on loopback."""

import importlib
import io
import platform
import sys
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from slotwise.core.cards import Card


@pytest.fixture
def prebuilt(monkeypatch, tmp_path):
    """On a machine with an RTX 5090 and CUDA 12.4. pip installs into a folder of its own."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    module = importlib.import_module("prebuilt")
    for each in module, module.toolchains:
        monkeypatch.setattr(each, "cards", lambda: [Card("RTX 5090", "cuda", "120")])
    monkeypatch.setattr(module, "_cuda_runtime", lambda major: 12040 if major == 12 else 0)
    monkeypatch.setattr(module.backend, "PREBUILT", tmp_path / "prebuilt")
    monkeypatch.setattr(module.backend, "installed_modules", lambda: tmp_path / "backends")
    monkeypatch.setenv("PIP_TARGET", str(tmp_path / "site"))
    for name in "BACKEND", "CMAKE_ARGS", "PREBUILT":
        monkeypatch.delenv(name, raising=False)
    return module


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts an empty wheel on the index."""

    def write(variant, version):
        folder, name = tmp_path / variant / "llama-cpp-python", f"llama_cpp_python-{version}"
        folder.mkdir(parents=True)
        facts = f"Metadata-Version: 2.1\nName: llama-cpp-python\nVersion: {version}\n"
        with zipfile.ZipFile(folder / f"{name}-py3-none-linux_{platform.machine()}.whl", "w") as z:
            z.writestr("variant", variant)
            z.writestr(f"{name}.dist-info/METADATA", facts)
            z.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
            z.writestr(f"{name}.dist-info/RECORD", "")

    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as index:
        monkeypatch.setenv("PREBUILT_INDEX", f"http://127.0.0.1:{index.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=index.serve_forever, args=[0.01]).start()
        yield write
        index.shutdown()


@pytest.mark.parametrize("healthy", [True, False])
def test_the_matching_wheel_is_kept_only_if_doctor_passes(
    prebuilt, publish, smol_model, dense_model, tmp_path, monkeypatch, capfd, healthy
):
    version = prebuilt.backend.VERSION
    for variant, released in ("cu130", version), ("cu124", "0.3.1"), ("cu123", version):
        publish(variant, released)
    monkeypatch.setenv("PREBUILT", "yes")
    monkeypatch.setenv("LLAMA_ARG_MODEL", str(smol_model if healthy else dense_model))
    monkeypatch.setenv("LLAMA_ARG_THREADS", "1")
    assert prebuilt.install() == prebuilt.backend.PREBUILT.exists() == healthy
    assert (tmp_path / "site/variant").read_text() == "cu123"
    assert "kernels made for this card" in capfd.readouterr().err


def test_otherwise_it_says_why_it_compiles(prebuilt, publish, tmp_path, monkeypatch, capsys):
    def reason():
        assert not prebuilt.install()
        return capsys.readouterr().err

    assert "none is published" in reason()
    publish("cu124", prebuilt.backend.VERSION)
    assert "add PREBUILT=yes" in reason()
    monkeypatch.setattr(sys, "stdin", terminal := io.StringIO("n\n"))
    terminal.isatty = lambda: True
    assert "Use it?" in reason()
    monkeypatch.setattr(prebuilt, "_cuda_runtime", lambda major: 0)
    assert "needs CUDA's libraries" in reason()
    monkeypatch.setenv("BACKEND", "cuda,vulkan")
    assert "exactly one GPU backend" in reason()
    monkeypatch.setenv("BACKEND", "cpu")
    assert reason() == ""
    assert not (tmp_path / "site").exists()
