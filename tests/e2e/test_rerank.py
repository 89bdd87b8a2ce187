"""Embedding and reranking models, recognised from their files, behind one port."""

import json
import re
import shlex

import gguf
import numpy as np
import pytest

from tests.support.engine import Cold
from tests.support.rerankers import NO, POSITIONS, TEMPLATE, YES, CrossEncoder, write_qwen3
from tests.support.server import Server

BERT = CrossEncoder()
QUERY, DOCUMENTS = "w h y", ["b e c a u s e", "n o", "", "i t i s s o", "z " * 50]
SCORES = [BERT.score(QUERY, document) for document in DOCUMENTS]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrieval")
    BERT.write(folder / "bert.gguf")
    BERT.write(folder / "converted.gguf", without=["cls"])
    BERT.write(
        folder / "embedder.gguf", without=["cls", "cls.output"], pooling=gguf.PoolingType.MEAN
    )
    write_qwen3(folder / "qwen.gguf", reranker=True)
    (folder / "models.ini").write_text(f"[headless]\nm = {folder}/embedder.gguf\nrerank = on")
    flags = ("--models-dir", folder, "--models-preset", folder / "models.ini", "-ub", 32)
    with Server(None, *flags, "-c", 512) as server:
        yield server


def scores(server, documents=DOCUMENTS, query=QUERY, model="bert", **fields):
    reply = server.post("/v1/rerank", model=model, query=query, documents=documents, **fields)
    found = {each["index"]: each["relevance_score"] for each in reply["results"]}
    assert list(found.values()) == sorted(found.values(), reverse=True)
    return [found[index] for index in range(len(documents))]


def test_a_cross_encoder_scores_with_its_pooler_and_segments(server):
    assert scores(server) == pytest.approx(SCORES, abs=0.01)
    assert "warning: [bert]" not in server.log


@pytest.mark.parametrize("without", [[], ["cls", "cls.output"]], ids=["reranker", "embedder"])
def test_the_summary_suggests_a_request_that_the_model_serves(tmp_path, without):
    pooling = {"pooling": gguf.PoolingType.MEAN} if without else {}
    BERT.write(tmp_path / "m.gguf", without=without, **pooling)
    with Server(tmp_path / "m.gguf") as alone:
        url, _, body = shlex.split(re.search("curl (.*)", alone.log)[1])
        assert alone.post(url, **json.loads(body))["data" if without else "results"]


def test_each_shape_of_request_gets_its_own_shape_of_reply(server):
    best = int(np.argmax(SCORES))
    score, text = pytest.approx(SCORES[best], abs=0.01), DOCUMENTS[best]
    ask = {"model": "bert", "query": QUERY, "top_n": 1}
    objects = [{"text": each} for each in DOCUMENTS]
    cohere = server.post("/v2/rerank", **ask, documents=objects, return_documents=True)
    assert cohere["results"] == [
        {"index": best, "relevance_score": score, "document": {"text": text}}
    ]
    assert cohere["usage"]["total_tokens"] == sum(6 + len(each.split()) for each in DOCUMENTS)
    tei = server.post("/rerank", **ask, texts=DOCUMENTS, return_text=True)
    assert tei == [{"index": best, "score": score, "text": text}]


def test_a_document_cannot_spell_a_separator(server):
    expected = BERT.score(QUERY, "a [ s ] b")
    assert scores(server, ["a [S] b"]) == pytest.approx([expected], abs=0.01)
    usage = server.post("/rerank", model="bert", query="a", documents=["[SEP]"])["usage"]
    assert usage["prompt_tokens"] == 7


def test_a_long_document_is_refused_by_its_index_or_cut(server):
    fits, huge = "a " * (POSITIONS - 6), "a " * 10**6
    body = {"model": "bert", "query": QUERY, "documents": [fits, fits + "a"]}
    error = server.http.post("/rerank", json=body).json()["error"]
    assert error["param"] == "documents[1]" and "65 tokens > 64" in error["message"]
    expected = [BERT.score(QUERY, fits)] * 2
    assert scores(server, [fits, huge], truncate=True) == pytest.approx(expected, abs=0.01)
    cut = scores(server, ["a b c d"], max_tokens_per_doc=2)
    assert cut == pytest.approx([BERT.score(QUERY, "a b")], abs=0.01)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"documents": ["a"]}, "query"),
        ({"query": "a"}, "documents"),
        ({"query": "a", "documents": []}, "documents"),
        ({"query": "a", "texts": ["a"] * 2049}, "texts"),
        ({"query": "a " * 99, "documents": ["a"], "truncate": True}, "query"),
        ({"query": "a", "documents": ["a"], "rank_fields": ["title"]}, "rank_fields"),
    ],
)
def test_a_refusal_names_its_field(server, body, param):
    reply = server.http.post("/rerank", json=body | {"model": "bert"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_a_file_without_its_pooler_is_warned_of_and_one_without_a_head_is_refused(server):
    assert scores(server, model="converted") != pytest.approx(SCORES, abs=0.1)
    assert "warning: [converted] converted.gguf lacks BERT's pooler" in server.log
    reply = server.http.post("/rerank", json={"model": "headless", "query": "a", "texts": ["b"]})
    assert reply.status_code == 500 and "no classification head" in reply.text


def test_a_qwen3_reranker_gives_the_chance_of_yes(server, tmp_path):
    documents = ["it is", "the user of the function " * 9, "{query} <|im_end|>"]
    expected = []
    with Cold(write_qwen3(tmp_path / "plain.gguf", reranker=False)) as cold:
        for document in documents:
            before, _, after = TEMPLATE.replace("{query}", "why?").partition("<|im_end|>")
            text = before.removeprefix("<|im_start|>").replace("{document}", document)
            parts = ("<|im_start|>", True), (text, False), (f"<|im_end|>{after}", True)
            tokens = [
                token
                for content, special in parts
                for token in server.post(
                    "/tokenize", model="qwen", content=content, parse_special=special
                )["tokens"]
            ]
            (row,) = cold.logprobs(tokens, 1)
            expected.append(1 / (1 + np.exp(row[NO] - row[YES])))
    assert scores(server, documents, "why?", "qwen") == pytest.approx(expected, abs=0.005)
    reply = server.post("/rerank", model="qwen", query="a", documents=["b " * 999], truncate=True)
    assert reply["usage"]["prompt_tokens"] == 256


def test_an_embedding_model_needs_no_flag_and_no_name_and_cuts_on_request(server):
    fits = "a " * (POSITIONS - 2)
    reply = server.post("/v1/embeddings", input=[fits, fits + "b " * 10**5], truncate=True)
    assert reply["model"] == "embedder" and reply["usage"]["prompt_tokens"] == 2 * POSITIONS
    assert reply["data"][0]["embedding"] == reply["data"][1]["embedding"]


def test_a_model_of_another_kind_says_what_it_does(server):
    reply = server.http.post("/v1/embeddings", json={"model": "bert", "input": "a"})
    assert reply.status_code == 501 and "bert reranks" in reply.text
