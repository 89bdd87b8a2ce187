"""/completion, /infill and /embeddings, field by field against a real llama-server.

Part of `make test-parity`. The scripted model makes the text exact on both servers.
"""

import contextlib

import httpx
import numpy as np
import pytest

from benchmarks.server import Server as Rival
from tests.support.editor import SCRIPT, TOKENS
from tests.support.minilm import write_minilm
from tests.support.server import Server, events

START = {"prompt": "def f():", "cache_prompt": False}
FILES = {"input_prefix": "x =", "input_suffix": " + 2", "cache_prompt": False}
REQUESTS = {
    "plain": START,
    "n_predict": START | {"n_predict": 3, "return_tokens": True},
    "stop": START | {"stop": ["return"], "return_tokens": True},
    "n_indent": START | {"n_indent": 2},
    "token ids": START | {"prompt": [*b"def ", "f():"], "n_predict": 4},
    "prompts": START | {"prompt": ["def f():", list(b"def f():")], "n_predict": 4},
    "n_cmpl": START | {"n_cmpl": 2, "n_predict": 4, "seed": 7},
    "n_probs": START | {"n_probs": 1, "n_predict": 4},
    "post_sampling": START | {"n_probs": 2, "n_predict": 4, "post_sampling_probs": True},
    "sampling": START | {"top_k": 3, "min_p": 0.2, "logit_bias": [[70, -1.5]], "n_predict": 2},
    "grammar": START | {"grammar": 'root ::= "\\n    x"'},
    "fields": START | {"n_predict": 2, "response_fields": ["stop", "timings/prompt_n", "no"]},
    "context full": START | {"prompt": "x" * 1010 + "def f():"},
    "infill": FILES,
    "infill with files": FILES | {"input_extra": [{"filename": "a", "text": "A"}, {"text": "B"}]},
    "infill, long": FILES | {"input_prefix": "p" * 99, "input_suffix": "s" * 99, "prompt": "L"},
}
# Settings of features that slotwise lacks, or that do not apply without a chat template.
ABSENT = {
    *("n_keep", "n_discard", "lora", "backend_sampling"),
    *("grammar_lazy", "grammar_triggers", "preserved_tokens", "speculative.types"),
    *("chat_format", "reasoning_format", "reasoning_in_content", "generation_prompt"),
}


@contextlib.contextmanager
def both(binary, model, *flags):
    flags = [*map(str, flags), "-t", "1", "--alias", "model"]
    rival = Rival([binary, "-m", model, *flags], {}, model.parent)
    rival.start()
    url = f"http://127.0.0.1:{rival.port}"
    try:
        with Server(model, *flags) as ours, httpx.Client(base_url=url, timeout=120) as theirs:
            yield ours.http, theirs
    finally:
        rival.stop()


@pytest.fixture(scope="module")
def coders(llama_server, scripted_model):
    flags = ("-c", 1024, "-b", 64, "-np", 2, "-kvu", "--temp", 0)
    with both(llama_server, scripted_model(SCRIPT, **TOKENS), *flags) as pair:
        yield pair


def comparable(value, name=""):
    """Times and slots need only be there, and floats agree to float32's precision."""
    if name.endswith(("_ms", "_second", "id_slot")):
        return "any"
    if isinstance(value, dict):
        kept = (k for k in value if k not in ABSENT and not k.startswith("draft_"))
        return {key: comparable(value[key], key) for key in kept}
    if isinstance(value, list):
        return [comparable(each) for each in value]
    return round(value, 4) if isinstance(value, float) else value


def folded(response):
    """For each reply, its chunks' fields joined, and its last event."""
    replies = {}
    for chunk in filter(None, events(response)):  # llama-server may send a null
        reply = replies.setdefault(chunk.get("index", 0), {"keys": set()})
        if chunk["stop"]:
            reply["final"] = chunk
            continue
        reply["keys"] |= chunk.keys() - {"timings"}  # llama-server repeats them at a stop string
        for name in chunk.keys() & {"content", "tokens", "completion_probabilities"}:
            reply[name] = reply[name] + chunk[name] if name in reply else chunk[name]
    return [replies[index] for index in sorted(replies)]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", REQUESTS)
def test_text(coders, name, stream):
    path = "/infill" if name.startswith("infill") else "/completion"
    replies = [http.post(path, json=REQUESTS[name] | {"stream": stream}) for http in coders]
    assert [reply.status_code for reply in replies] == [200, 200]
    ours, theirs = (comparable(folded(reply) if stream else reply.json()) for reply in replies)
    if (name, stream) == ("n_indent", True):  # it has sent the token that it then cuts off
        theirs[0]["content"] = theirs[0]["content"].removesuffix("p")
    assert ours == theirs


@pytest.mark.parametrize("pooling", ["mean", "cls", "none"])
def test_embeddings(llama_server, model_folder, pooling):
    model = write_minilm(model_folder / "minilm.gguf")
    with both(llama_server, model, "--embeddings", "--pooling", pooling) as pair:
        for norm in (2, 1, -1):
            body = {"content": ["A cat sleeps.", "Hi"], "embd_normalize": norm}
            ours, theirs = (http.post("/embedding", json=body).json() for http in pair)
            for mine, other in zip(ours, theirs, strict=True):
                np.testing.assert_allclose(mine.pop("embedding"), other.pop("embedding"), atol=0.01)
                assert mine == other
        ours, theirs = (http.post("/v1/embeddings", json={"input": "Hi"}) for http in pair)
        assert ours.status_code == theirs.status_code
        assert ours.json().keys() == theirs.json().keys()
        assert ours.json().get("usage") == theirs.json().get("usage")
