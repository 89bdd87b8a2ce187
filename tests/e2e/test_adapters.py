"""Choosing LoRA adapters by flag, by preset, by route and by request."""

import pytest

from tests.support.adapters import write_adapter, write_merged
from tests.support.engine import TOLERANCE, Cold
from tests.support.server import Server

PROMPT = list(range(40, 120))
PRESET = """\
c = 512
[tuned]
model = "base.gguf"
lora-scaled = "half.gguf:0.5"
lora = ["whole.gguf"]

[embedder]
model = "base.gguf"
embeddings = true
pooling = "mean"
lora = "whole.gguf"
lora-init-without-apply = true

[merged]
model = "merged.gguf"
embeddings = true
pooling = "mean"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, dense_model):
    folder = tmp_path_factory.mktemp("lora")
    (folder / "base.gguf").symlink_to(dense_model)
    write_adapter(folder / "half.gguf", dense_model, 1, lora__task_name="poems")
    whole = write_adapter(folder / "whole.gguf", dense_model, 2)
    write_merged(folder / "merged.gguf", dense_model, {whole: 1})
    (folder / "models.toml").write_text(PRESET)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server(None, "--models-preset", folder / "models.toml") as server:
        yield server


def check(server, folder, half, whole, **fields):
    """Returns how many tokens were cached."""
    body = {"prompt": PROMPT, "n_predict": 1, "temperature": 0, "n_probs": 5}
    reply = server.post("/completion", model="tuned", **body, **fields)
    top = {it["id"]: it["logprob"] for it in reply["completion_probabilities"][0]["top_logprobs"]}
    scales = {folder / "half.gguf": half, folder / "whole.gguf": whole}
    with Cold(write_merged(folder / "oracle", folder / "base.gguf", scales)) as cold:
        (row,) = cold.logprobs(PROMPT, 1)
    assert top == pytest.approx({id: row[id] for id in top}, abs=TOLERANCE)
    return reply["timings"]["cache_n"]


def test_a_request_beats_the_route_which_beats_the_flags(server, folder):
    assert check(server, folder, 0.5, 1) == 0 and check(server, folder, 0.5, 1, lora=[]) > 0
    assert check(server, folder, 0, 2, lora=[{"id": 1, "scale": 2}]) == 0
    assert server.http.post("/lora-adapters", json=[{"id": 1, "scale": 2}]).json()["success"]
    server.post("/models/unload", model="tuned")
    assert check(server, folder, 0, 2) > 0
    assert check(server, folder, 0, 0, lora=[{"id": 0, "scale": 0}]) == 0
    first, second = server.http.get("/lora-adapters?model=tuned").json()
    described = {"path": str(folder / "half.gguf"), "task_name": "poems", "prompt_prefix": ""}
    assert first == {"id": 0, "scale": 0} | described and second["scale"] == 2

    write_adapter(folder / "whole.gguf", folder / "base.gguf", 3)
    server.post("/models/unload", model="tuned")
    assert check(server, folder, 0, 2) == 0
    write_adapter(folder / "whole.gguf", folder / "base.gguf", 2)


def test_an_unknown_adapter_is_refused(server):
    wrong = [{"id": 2, "scale": 1}]
    for path, body in ("/lora-adapters", wrong), ("/completion", {"prompt": "a", "lora": wrong}):
        reply = server.http.post(path, json=body)
        assert reply.status_code == 400 and "ids run from 0 to 1" in reply.text
    assert server.http.post("/lora-adapters", json={"id": 0}).status_code == 400


def test_an_embedding_model_follows_the_route(server):
    def embed(model):
        return server.post("/v1/embeddings", model=model, input=PROMPT)["data"][0]["embedding"]

    merged = pytest.approx(embed("merged"), abs=0.002)
    assert embed("embedder") != merged
    server.http.post("/lora-adapters?model=embedder", json=[{"id": 0, "scale": 1}])
    assert embed("embedder") == merged
