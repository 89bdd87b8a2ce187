import json

import httpx
import numpy as np
import openai
import pytest

from tests.support.minilm import REFERENCE, write_minilm
from tests.support.server import Server, wait_for
from tests.support.weather import openai_client

CASES = json.loads(REFERENCE.read_text())
TEXTS = [case["text"] for case in CASES]
VECTORS = np.array([case["vector"] for case in CASES])


@pytest.fixture(scope="module")
def minilm(model_folder):
    with Server(write_minilm(model_folder / "minilm.gguf"), "--embeddings") as server:
        yield server


def embed(server, input, **fields):
    reply = openai_client(server).embeddings.create(
        model="any", input=input, encoding_format="float", **fields
    )
    assert [entry.index for entry in reply.data] == list(range(len(reply.data)))
    return np.array([entry.embedding for entry in reply.data]), reply.usage.prompt_tokens


def test_vectors_match_another_runtime_s(minilm):
    vectors, tokens = embed(minilm, TEXTS)
    assert tokens == sum(case["tokens"] for case in CASES)
    np.testing.assert_allclose(vectors, VECTORS, atol=1e-3)


def test_another_tokenizers_ids_get_langchains_remedy(minilm):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embed(minilm, [[9906, 100_000]])


def test_a_batch_that_needs_several_passes_keeps_its_order(minilm):
    vectors, _ = embed(minilm, TEXTS[:2] * 40)
    np.testing.assert_allclose(vectors, np.tile(VECTORS[:2], (40, 1)), atol=1e-3)


def test_base64_and_token_ids_give_the_same_vector(minilm):
    ids = minilm.http.post("/tokenize", json={"content": TEXTS[0], "add_special": True}).json()
    reply = minilm.openai.embeddings.create(model="any", input=ids["tokens"])  # asks for base64
    np.testing.assert_allclose(reply.data[0].embedding, VECTORS[0], atol=1e-3)


def test_dimensions_cuts_and_then_normalises(minilm):
    (vector,), _ = embed(minilm, TEXTS[0], dimensions=32)
    head = VECTORS[0, :32]
    np.testing.assert_allclose(vector, head / np.linalg.norm(head), atol=3e-3)


@pytest.mark.parametrize(("norm", "order", "length"), [(1, 1, 1), (0, np.inf, 32760), (3, 3, 1)])
def test_the_native_route_takes_other_norms(minilm, norm, order, length):
    body = {"content": TEXTS[0], "embd_normalize": norm}
    ((vector,),) = [each["embedding"] for each in minilm.http.post("/embedding", json=body).json()]
    assert np.linalg.norm(vector, order) == pytest.approx(length, rel=1e-5)


def test_an_input_may_fill_the_context_and_no_more(minilm):
    assert embed(minilm, "word " * 510)[1] == 512
    with pytest.raises(openai.BadRequestError, match="513 tokens > 512") as refusal:
        embed(minilm, ["fits", "word " * 511])
    assert refusal.value.param == "input[1]"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "input"),
        ({"input": []}, "input"),
        ({"input": [[1], []]}, "input[1]"),
        ({"input": [99999]}, "input[0]"),
        ({"input": ["a"] * 2049}, "input"),
        ({"input": "a", "dimensions": 385}, "dimensions"),
    ],
)
def test_a_refusal_names_its_field(minilm, body, param):
    reply = minilm.http.post("/v1/embeddings", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_work_stops_when_the_client_hangs_up(minilm):
    with pytest.raises(httpx.ReadTimeout):
        minilm.http.post("/embeddings", json={"input": ["word " * 500] * 200}, timeout=0.3)
    wait_for(lambda: "POST /embeddings 499 cancelled" in minilm.log)


def test_a_large_body_holds_up_no_other_while_it_is_computed(minilm):
    worker, padding = minilm.worker, " " * 2**20
    worker.suspend()
    try:
        with minilm.send("/embeddings", input="a", padding=padding):
            wait_for(lambda: minilm.metrics()["llamacpp:requests_deferred"] == 1)
            body = {"content": "a", "padding": padding}
            assert minilm.http.post("/tokenize", json=body, timeout=20).status_code == 200
    finally:
        worker.resume()


def test_an_encoder_refuses_to_generate(minilm):
    reply = minilm.http.post("/completion", json={"prompt": "Hello"})
    assert reply.status_code == 501
    assert "gives embeddings" in reply.json()["error"]["message"]


def test_without_the_flag_the_error_names_it(hybrid):
    reply = hybrid.http.post("/v1/embeddings", json={"input": "a"})
    assert reply.status_code == 501
    assert "--embeddings" in reply.json()["error"]["message"]


def test_without_pooling_only_the_native_route_answers(dense_model):
    with Server(dense_model, "--embeddings", "-c", 256) as server:
        body = {"input": [[1, 2, 3], [4]]}
        assert "--pooling" in server.http.post("/v1/embeddings", json=body).text
        reply = server.http.post("/embeddings", json=body).json()
        too_many = server.http.post("/embeddings", json={"input": ["a" * 250] * 1000})
        assert "tokens in one request" in too_many.json()["error"]["message"]
    assert [len(each["embedding"]) for each in reply] == [3, 1]
