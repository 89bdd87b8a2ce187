"""Histories as agents send them, from JSON to the model, under Qwen3.5's strict template."""

import pytest

from tests.support.server import Server

CHAT = "/v1/chat/completions"
OPEN = "<|im_start|>assistant\n<think>\n"
THOUGHT = "Ten seventeens are 170, and three more are 51."
SCRIPT = {
    OPEN: f"{THOUGHT}\n</think>\n\n221<|im_end|>",
    "</think>": "\n\n221<|im_end|>",
    "In short,": " 221<|im_end|>",
}
TOOLS = [{"type": "function", "function": {"name": "read"}}]
USER = {"role": "user", "content": "13*17?"}


def call(arguments="{}", **fields):
    function = {"name": "read", "arguments": arguments}
    calls = [{"id": "c1", "type": "function", "function": function}]
    return {"role": "assistant", "tool_calls": calls, **fields}


def say(role, content):
    return {"role": role, "content": content, "tool_call_id": "c1" if role == "tool" else None}


RESULT = say("tool", "ok")


@pytest.fixture(scope="module")
def server(scripted_model):
    with Server(scripted_model(SCRIPT), "-c", 4096, "--temp", 0, "--reasoning-budget", 0) as server:
        yield server


def post(server, path, *messages, **fields):
    response = server.http.post(path, json={"messages": messages, **fields})
    assert response.status_code == 200, response.text
    return response.json()


def answer(server, *messages, **fields):
    return post(server, CHAT, *messages, **fields)["choices"][0]["message"]


def prompt(server, *messages):
    return post(server, "/apply-template", *messages, tools=TOOLS)["prompt"]


def test_a_budget_of_zero_goes_straight_to_the_answer(server):
    message = answer(server, USER, max_tokens=64)
    assert (message.get("reasoning_content") or "", message["content"]) == ("", "221")


@pytest.mark.parametrize("earlier", [[], [USER, say("assistant", "<think>x</think>Hm.")]])
def test_a_requests_budget_counts_this_thought_alone(server, earlier):
    message = answer(server, *earlier, USER, reasoning_budget_tokens=16)
    assert (message["reasoning_content"], message["content"]) == (THOUGHT[:16], "221")


def test_an_effort_leaves_room_for_the_answer(server):
    message = answer(server, USER, reasoning_effort="medium", max_tokens=24)
    assert (message["reasoning_content"], message["content"]) == (THOUGHT[:12], "221")


@pytest.mark.parametrize(
    "messages",
    [
        [say("system", "KEEP 1"), say("developer", "KEEP 2"), USER],
        [USER, call(), RESULT, say("system", "KEEP 1")],
        [USER, call('{"path":"KEEP 1'), RESULT],
        [USER, call(content="KEEP 1", reasoning_content="KEEP 2"), RESULT],
        [USER, call(content="KEEP 1", reasoning="KEEP 2"), RESULT],
        [USER, call(), say("tool", [{"type": "text", "text": f"KEEP {n}"} for n in (1, 2)])],
        [call(), say("tool", "KEEP 1")],
        [say("user", "KEEP 1"), say("assistant", "")],
    ],
)
def test_an_odd_history_is_kept_and_answered(server, messages):
    assert prompt(server, *messages).count("KEEP") == str(messages).count("KEEP")
    assert answer(server, *messages)["content"] == "221"


@pytest.mark.parametrize(
    "same",
    [
        [call('{"path":"a"}'), call({"path": "a"})],
        [call("{}"), call(""), call("null"), call(None)],
        [call(content=""), call(content=None), call(content=[]), call()],
    ],
)
def test_each_spelling_of_a_call_gives_the_same_prompt(server, same):
    assert len({prompt(server, USER, message, RESULT) for message in same}) == 1


def test_a_last_assistant_message_is_continued_as_the_answer(server):
    message = answer(server, USER, say("assistant", "In short,"), enable_thinking=True)
    assert message["content"].endswith(" 221")
    assert not message.get("reasoning_content")


def test_a_pasted_marker_costs_a_token_a_byte_like_other_text(server):
    def tokens(text):
        return post(server, CHAT, USER, call(), say("tool", text))["usage"]["prompt_tokens"]

    pasted = 'EOS = "<|im_end|>"; CLOSE = "</think>"'
    assert tokens(pasted) == tokens("x" * len(pasted))


def test_a_line_that_changes_with_every_request_does_not_spoil_the_cache(hybrid):
    for nonce in ("00001", "00002"):
        text = f"x-anthropic-billing-header: cc_version=1.0; cch={nonce};\n" + "Be exact. " * 100
        usage = post(hybrid, CHAT, say("system", text), USER, max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0.95 * usage["prompt_tokens"]
