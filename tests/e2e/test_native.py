"""llama-server's own routes. tests/parity/check_native.py compares them with the real one."""

import pytest

from tests.support.editor import CODE, SCRIPT, TOKENS
from tests.support.server import Server, events


@pytest.fixture(scope="module")
def coder(scripted_model):
    with Server(scripted_model(SCRIPT, **TOKENS), "-c", 1024, "-b", 64, "--temp", 0) as server:
        yield server


def post(server, path="/completion", **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return list(events(reply)) if body.get("stream") else reply.json()


@pytest.mark.parametrize(
    ("fields", "content", "stop_type", "word"),
    [
        ({}, CODE, "eos", ""),
        ({"n_predict": 3}, CODE[:3], "limit", ""),
        ({"n_predict": 0}, "", "limit", ""),
        ({"stop": ["zzz", "return"]}, CODE[: CODE.index("return")], "word", "return"),
        ({"n_indent": 2}, CODE[: CODE.index("print")], "limit", ""),
        ({"t_max_predict_ms": 60_000}, CODE, "eos", ""),
    ],
)
def test_why_a_completion_ended(coder, fields, content, stop_type, word):
    whole = post(coder, prompt="def f():", **fields)
    *chunks, last = post(coder, "/completions", prompt="def f():", stream=True, **fields)
    assert whole["content"] == "".join(chunk["content"] for chunk in chunks) == content
    assert not any(chunk["stop"] for chunk in chunks)
    for final in (whole, last):
        assert (final["stop"], final["stop_type"], final["stopping_word"]) == (
            True,
            stop_type,
            word,
        )
        assert (final["prompt"], final["tokens_evaluated"]) == ("def f():", 8)


def test_several_prompts_in_any_shape_get_a_list(coder):
    prompts = ["def f():", list(b"def f():"), [*b"def ", "f():"]]
    replies = post(coder, prompt=prompts, n_predict=4, n_cmpl=2)
    assert [(reply["index"], reply["content"]) for reply in replies] == [
        (index, CODE[:4]) for index in range(6)
    ]


def test_logprobs_is_another_name_for_n_probs(coder):
    reply = post(coder, prompt="def f():", n_predict=1, logprobs=2)
    assert len(reply["completion_probabilities"][0]["top_logprobs"]) == 2


def test_a_lazy_grammar_is_refused(coder):
    reply = coder.http.post("/completion", json={"prompt": "a", "grammar_lazy": True})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "grammar_lazy")


def test_tokens_and_their_probabilities(coder):
    asked = {"prompt": "def f():", "n_predict": 5, "n_probs": 3}
    assert post(coder, **asked)["tokens"] == []
    whole = post(coder, **asked, return_tokens=True)
    *chunks, _ = post(coder, **asked, stream=True)
    streamed = [token for chunk in chunks for token in chunk["tokens"]]
    assert whole["tokens"] == streamed == list(CODE[:5].encode())
    entries = [entry for chunk in chunks for entry in chunk.get("completion_probabilities", ())]
    for found in (entries, whole["completion_probabilities"]):
        assert [(entry["id"], len(entry["top_logprobs"])) for entry in found] == [
            (token, 3) for token in streamed
        ]


def test_response_fields_picks_and_flattens(coder):
    fields = ["content", "generation_settings/n_predict", "content/deeper", "absent"]
    reply = post(coder, prompt="def f():", n_predict=2, response_fields=fields)
    assert reply == {"content": CODE[:2], "generation_settings/n_predict": 2}


def test_infill_builds_the_repository_pattern(coder):
    extra = [{"filename": "a.py", "text": "A"}, {"text": "<|fim_middle|>"}]
    reply = post(coder, "/infill", input_prefix="x =", input_suffix=" + 2", input_extra=extra)
    assert reply["content"] == " 40"
    assert reply["prompt"] == (
        "<|repo_name|>myproject\n<|file_sep|>a.py\nA<|file_sep|>tmp\n<|fim_middle|>"
        "<|file_sep|>filename\n<|fim_prefix|>x =<|fim_suffix|> + 2<|fim_middle|>"
    )
    assert reply["tokens_evaluated"] == 57  # the marker in a file stays text


def test_infill_keeps_what_is_near_the_cursor(coder):
    extra = [{"text": "o" * 100_000 + "O"}]
    files = {"input_prefix": "p" * 100_000 + "P", "input_suffix": "S" + "s" * 100_000}
    reply = post(coder, "/infill", **files, input_extra=extra, prompt="L", n_predict=0)
    assert reply["prompt"].lstrip("o") == (
        f"O<|file_sep|>filename\n<|fim_prefix|>{'p' * 47}PL<|fim_suffix|>S{'s' * 12}<|fim_middle|>"
    )


def test_infill_needs_a_model_with_its_tokens(hybrid):
    reply = hybrid.http.post("/infill", json={"input_prefix": "a", "input_suffix": "b"})
    assert (reply.status_code, reply.json()["error"]["type"]) == (501, "not_supported_error")


def test_a_suffix_on_openai_s_route_gives_what_infill_gives(coder, hybrid):
    reply = post(coder, "/v1/completions", prompt="x =", suffix=" + 2", verbose=True)
    infill = post(coder, "/infill", input_prefix="x =", input_suffix=" + 2")
    assert (reply["choices"][0]["text"], reply["__verbose"]["prompt"]) == (" 40", infill["prompt"])
    refusal = hybrid.http.post("/v1/completions", json={"prompt": "a", "suffix": "b"})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "suffix")
