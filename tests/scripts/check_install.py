"""`make test-install`: the last commit as pip installs it, used far from the checkout.

Pip is handed the bindings that `make setup` compiled, so that it does not compile them again.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pictures import image_part, png, text_part
from tests.support.server import Server

ROOT = Path(__file__).parents[2]


def run(*command):
    return subprocess.check_output(command, text=True).strip()


@pytest.fixture(scope="module", params=["wheel", "git URL"])
def installed(request, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("installed"), f"git+{ROOT.as_uri()}"
    bindings = Path(run(sys.executable, ROOT / "scripts" / "backend.py", "wheel"))
    run(sys.executable, "-m", "venv", folder)
    pip = ["env", "-u", "PYTHONPATH", folder / "bin" / "pip", "-q"]
    if request.param == "wheel":
        run(*pip, "wheel", "--no-deps", "-w", folder, source)
        (source,) = folder.glob("slotwise-*.whl")
    run(*pip, "install", "--find-links", bindings.parent, source)
    return folder / "bin"


@pytest.fixture(autouse=True)
def elsewhere(installed, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(sys, "executable", installed / "python")  # which `Server` starts


def test_it_chats(installed, smol_model):
    question = ["-p", "What is the capital of France?", "--temp", "0", "-n", "16", "-t", "1"]
    assert "Paris" in run(installed / "slotwise", "chat", "-m", smol_model, *question)


def test_it_reads_images_and_has_the_libraries_of_its_page(projector, hybrid_model):
    def first_token(seed):
        messages = [{"role": "user", "content": [image_part(png(seed)), text_part("What?")]}]
        options = {"max_tokens": 1, "temperature": 0, "logprobs": True}
        reply = server.post("/v1/chat/completions", messages=messages, **options)
        return reply["choices"][0]["logprobs"]["content"][0]["logprob"]

    with Server(hybrid_model, "--mmproj", projector, "-c", 1024) as server:
        assert first_token(1) != pytest.approx(first_token(2), abs=1e-4)
        assert server.http.get("/static/vendor/dompurify/purify.es.mjs").status_code == 200
