"""Public benchmark clients run to their end against SmolLM2."""

import hashlib
import json
import re

import pytest

from tests.agents.install import BENCHMARKS, LM_EVAL, SMOL_GGUF, SMOL_TOKENIZER
from tests.conftest import ROOT
from tests.support.server import Server

pytestmark = pytest.mark.timeout(1500)

# Model-written. The right choice comes first here; the task has them in alphabetical order.
QUESTIONS = {
    "The capital of France is": ["Paris", "Tokyo", "Cairo", "Lima"],
    "Monday, Tuesday, Wednesday,": ["Thursday", "Sunday", "March", "Saturday"],
    "One, two, three, four,": ["five", "nine", "twelve", "zero"],
    "When water freezes, it turns into": ["ice", "sand", "wood", "milk"],
    "Bees live in a hive and make": ["honey", "glass", "steel", "cheese"],
    "The Earth travels once a year": ["around the Sun", "under the sea", "to my house", "by bus"],
    "She unlocked the door with her": ["key", "soup", "cloud", "river"],
    "Romeo and Juliet is a play by": ["William Shakespeare", "Isaac Newton", "Cleopatra", "Bach"],
}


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


def test_lm_eval_scores_choices_by_the_prompt_s_log_probabilities(server, sandbox):
    rows = [
        {"text": text, "choices": sorted(choices), "label": sorted(choices).index(choices[0])}
        for text, choices in QUESTIONS.items()
    ]
    sandbox.write("facts.jsonl", "\n".join(map(json.dumps, rows)))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(sandbox.home / "facts.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    sandbox.write("tasks/facts.yaml", json.dumps(task))  # JSON is YAML
    sandbox.run(
        *(LM_EVAL / "bin/lm-eval", "run", "--model", "local-completions", "--batch_size", 4),
        *("--model_args", f"base_url={server.url}/v1/completions", "model=smol"),
        f"tokenizer={SMOL_TOKENIZER.parent}",
        *("--tasks", sandbox.home / "tasks/facts.yaml", "--output_path", "report"),
        HF_HUB_OFFLINE="1",
    )
    (report,) = sandbox.project.glob("report/**/results_*.json")
    scores = json.loads(report.read_text())["results"]["facts"]
    print(scores)
    assert scores["acc,none"] == 1  # by chance, a quarter
