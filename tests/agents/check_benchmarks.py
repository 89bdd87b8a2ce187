"""Two public benchmark clients run to their end against SmolLM2. Their scores do not matter."""

import hashlib
import json
import re

import pytest

from tests.agents.install import BENCHMARKS, SMOL_GGUF, SMOL_TOKENIZER
from tests.conftest import ROOT
from tests.support.server import Server

pytestmark = pytest.mark.timeout(1500)


@pytest.fixture
def server():
    with Server(SMOL_GGUF, "-c", 8192, "--alias", "smol") as server:
        yield server
        outcomes = re.findall(r" POST \S+ (\d+ \w+) in ", server.log)
        print(f"{len(outcomes)} requests")
        assert set(outcomes) == {"200 ok"}, server.log


def test_tool_eval_bench(server, sandbox):
    report = sandbox.project / "report.json"
    sandbox.run(
        *(BENCHMARKS / "bin/tool-eval-bench", "run", "--base-url", server.url, "--short"),
        *("--max-turns", 3, "--timeout", 600, "--json-file", report),
        *("--backend-kwargs", json.dumps({"max_tokens": 96})),  # so small a model seldom stops
    )
    assert json.loads(report.read_text())["total_scenarios"] == 15


def test_llama_benchy(server, sandbox):
    # It cuts its prompts from a book, which it looks for in its cache before it downloads it.
    book, report = f"{server.url}/book", sandbox.project / "report.json"
    name = hashlib.md5(book.encode()).hexdigest()
    sandbox.write(f".cache/llama-benchy/{name}.txt", (ROOT / "docs/flags.md").read_text())
    sandbox.run(
        *(BENCHMARKS / "bin/llama-benchy", "--base-url", f"{server.url}/v1", "--model", "smol"),
        *("--tokenizer", SMOL_TOKENIZER, "--book-url", book, "--exit-on-first-fail"),
        *("--pp", 128, "--tg", 16, "--depth", 0, 256, "--concurrency", 1, 2, "--runs", 1),
        *("--format", "json", "--save-result", report),
    )
    runs = json.loads(report.read_text())["benchmarks"]
    assert len(runs) == 4
    assert all(run["tg_throughput"]["mean"] > 0 for run in runs)
