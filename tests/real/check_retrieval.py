"""A retrieval job on one port, with real models as llama.cpp's converter writes them."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from tests.agents.install import pip_install
from tests.real.install import CONVERTER, CONVERTER_PIP, FOLDER
from tests.support.server import Server

pytestmark = pytest.mark.timeout(900)

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUERY = "When does the ferry to the island leave?"
DOCUMENTS = [
    "The island has two bakeries, a school and a lighthouse.",
    "Tickets for the ferry are sold on board, and bicycles travel free.",
    "Sourdough needs a starter that is fed with flour every day.",
    "The ferry to the island leaves the harbour at seven in the morning.",
    "Crème brûlée costs €7.50 in 東京!",
    "The last train to the city leaves at midnight. " * 80,
]


def run(*words, stdin=""):
    command = [CONVERTER / "bin/python", Path(__file__).with_name("retrieval.py"), *words]
    return subprocess.run(
        command, input=stdin, text=True, check=True, stdout=subprocess.PIPE
    ).stdout


def download(repository):
    return snapshot_download(
        repository, allow_patterns=["*.json", "vocab.txt", "model.safetensors"]
    )


@pytest.fixture(scope="module")
def router(llama_source, tmp_path_factory):
    pip_install(CONVERTER, CONVERTER_PIP)
    folder = FOLDER / "retrieval"
    folder.mkdir(parents=True, exist_ok=True)
    models = {"embed": [EMBEDDER], "rerank": [RERANKER, "--pooler"], "no-pooler": [RERANKER]}
    for name, (repository, *flags) in models.items():
        if not (folder / f"{name}.gguf").exists():
            run("convert", llama_source, download(repository), folder / "part", *flags)
            (folder / "part").rename(folder / f"{name}.gguf")
    preset = tmp_path_factory.mktemp("preset") / "models.ini"
    preset.write_text(f"[chat]\nhf = {CHAT}\nc = 2048\n")
    with Server(None, "--models-dir", folder, "--models-preset", preset) as server:
        yield server


def rerank(router, documents, model="rerank", **fields):
    body = {"model": model, "query": QUERY, "documents": documents, "truncate": True, **fields}
    return router.openai.post("/rerank", body=body, cast_to=object)["results"]


def test_embed_then_rerank_then_chat(router):
    texts = [QUERY, *DOCUMENTS]
    reply = router.openai.embeddings.create(
        model="embed", input=texts, extra_body={"truncate": True}
    )
    query, *vectors = np.array([each.embedding for each in reply.data])
    nearest = [DOCUMENTS[index] for index in np.argsort(-(vectors @ query))[:3]]
    (best,) = rerank(router, nearest, top_n=1)
    assert nearest[best["index"]] == DOCUMENTS[3]
    messages = [{"role": "user", "content": f"{nearest[best['index']]}\n\n{QUERY}"}]
    answer = router.openai.chat.completions.create(
        model="chat", messages=messages, temperature=0, max_tokens=40
    )
    print(answer.choices[0].message.content)
    assert "seven" in answer.choices[0].message.content and len(router.workers()) == 3


def test_scores_equal_those_of_transformers_if_the_file_has_the_pooler(router):
    pairs = json.dumps([[QUERY, document] for document in DOCUMENTS])
    expected = np.array(json.loads(run("score", download(RERANKER), stdin=pairs)))
    errors = {}
    for model in "rerank", "no-pooler":
        results = rerank(router, DOCUMENTS, model)
        errors[model] = max(abs(it["relevance_score"] - expected[it["index"]]) for it in results)
    print(expected.round(3), errors)
    assert errors["rerank"] < 0.05 < errors["no-pooler"]
    warned = [line for line in router.log.splitlines() if "lacks BERT's pooler" in line]
    assert len(warned) == 1 and "no-pooler.gguf" in warned[0]
