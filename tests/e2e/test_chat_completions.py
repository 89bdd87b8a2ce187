"""The wire format of /v1/chat/completions, as the OpenAI SDK reads it."""

import json
from decimal import Decimal
from functools import partial
from typing import Literal

import pydantic
import pytest

from tests.support.server import Server
from tests.support.weather import PATCH, openai_client

CHAT = "/v1/chat/completions"
OPEN = "<|im_end|>\n<|im_start|>assistant\n<think>\n"
CALL = "<tool_call>\n<function=read>\n<parameter=path>\n{}\n</parameter>\n</function>\n</tool_call>"
THOUGHT, ANSWER = "Six sevens, or END.", "It is 42 🦙. END of story"
SCRIPT = {
    f"6*7?{OPEN}": f"{THOUGHT}\n</think>\n\n{ANSWER}<|im_end|>",
    f"Read.{OPEN}": f"Both.\n</think>\n\n{CALL.format('a.py')}\n{CALL.format('b.py')}<|im_end|>",
    f"SSE?{OPEN}": "Hm.\n</think>\n\nx\n\ndata: [DONE]\n\n\u2028\0y<|im_end|>",
    f"{OPEN}\n</think>\n\n": "No thought.<|im_end|>",
}
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": PATH}}]


@pytest.fixture(scope="module")
def scripted(scripted_model):
    with Server(scripted_model(SCRIPT), "-c", 4096, "-a", "actor", "--temp", 0) as server:
        yield server


def user(text):
    return [{"role": "user", "content": text}]


def whole(server, text, **fields):
    return server.openai.chat.completions.create(model="any", messages=user(text), **fields)


def streamed(server, text, **fields):
    """The completion as the SDK puts it together from the chunks."""
    completions = server.openai.chat.completions
    usage = {"include_usage": True}
    with completions.stream(model="any", messages=user(text), stream_options=usage, **fields) as s:
        return s.until_done().current_completion_snapshot


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


@both_ways
def test_reasoning_comes_apart_from_the_answer(scripted, ask):
    reply = ask(scripted, "6*7?")
    (choice,) = reply.choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert (choice.message.reasoning_content, choice.message.content) == (THOUGHT, ANSWER)
    assert (reply.model, reply.id[:9]) == ("actor", "chatcmpl-")
    usage = reply.usage
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    assert len(THOUGHT) <= usage.completion_tokens_details.reasoning_tokens <= len(THOUGHT) + 2


@both_ways
def test_parallel_calls_can_be_put_together(scripted, ask):
    (choice,) = ask(scripted, "Read.", tools=TOOLS).choices
    calls = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert [(c.type, c.function.name, json.loads(c.function.arguments)) for c in calls] == [
        ("function", "read", {"path": "a.py"}),
        ("function", "read", {"path": "b.py"}),
    ]
    assert len({call.id for call in calls}) == 2


def test_the_sdks_own_message_can_be_sent_back(scripted):
    message = streamed(scripted, "Read.", tools=TOOLS).choices[0].message.model_dump()
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": [{"type": "text", "text": "fine"}]}
        for call in message["tool_calls"]
    ]
    history = [*user("Read."), message, *results]
    prompt = scripted.post("/apply-template", messages=history, tools=TOOLS)["prompt"]
    assert "Both." in prompt and CALL.format("b.py") in prompt and prompt.count("fine") == 2


@both_ways
def test_a_stop_string_ends_the_answer_only(scripted, ask):
    (choice,) = ask(scripted, "6*7?", stop="END").choices
    assert (choice.message.reasoning_content, choice.message.content) == (THOUGHT, "It is 42 🦙. ")
    assert choice.finish_reason == "stop"


@both_ways
def test_text_that_looks_like_the_streams_own_framing_stays_text(scripted, ask):
    assert ask(scripted, "SSE?").choices[0].message.content == "x\n\ndata: [DONE]\n\n\u2028\0y"


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "none"},
        {"enable_thinking": False},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_budget_tokens": 0},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"enabled": False}},
        {"reasoning": {"effort": "none"}},
        {"think": False},
    ],
    ids=str,
)
def test_a_request_can_turn_thinking_off(scripted, fields):
    message = scripted.post(CHAT, messages=user("6*7?"), **fields)["choices"][0]["message"]
    assert message == {"role": "assistant", "content": "No thought."}


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_budget_tokens": 3},
        {"thinking_budget_tokens": 3},
        {"thinking_token_budget": 3},
        {"thinking_budget": 3},
        {"thinking": {"type": "enabled", "budget_tokens": 3}},
        {"reasoning": {"max_tokens": 3}},
    ],
    ids=str,
)
def test_a_budget_cuts_the_thought(scripted, fields):
    message = scripted.post(CHAT, messages=user("6*7?"), **fields)["choices"][0]["message"]
    assert message["reasoning_content"].strip() == "Six"


def test_reasoning_format_none_leaves_the_tags_in_the_content(scripted):
    reply = scripted.post(CHAT, messages=user("6*7?"), reasoning_format="none")
    content = reply["choices"][0]["message"]["content"]
    assert content.startswith("<think>") and content.endswith(f"</think>\n\n{ANSWER}")


def test_verbose_adds_the_result_of_llama_servers_own_route(scripted):
    fields = {"messages": user("6*7?"), "verbose": True, "return_tokens": True}
    reply = scripted.post(CHAT, **fields)
    with scripted.stream(CHAT, **fields) as events:
        *chunks, last, _ = events
    for verbose in (reply["__verbose"], last["__verbose"]):
        assert verbose["prompt"].endswith(f"6*7?{OPEN}") and verbose["stop_type"] == "eos"
        assert verbose["tokens_predicted"] == len(reply["__verbose"]["tokens"])
    assert not any("__verbose" in chunk for chunk in chunks)


def test_a_field_without_effect_is_logged_once(scripted):
    for _ in range(2):
        scripted.post(CHAT, messages=user("6*7?"), max_tokens=1, verbosity="low")
    assert scripted.log.count("the request field 'verbosity' has no effect") == 1


def test_a_custom_tool_gets_its_text_unescaped(weather):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "put [^</]+"}}
    tools = [{"type": "custom", "custom": {"name": "patch", "format": grammar}}]
    create = partial(openai_client(weather).chat.completions.create, model="any", tools=tools)
    message = create(messages=user("Patch!")).choices[0].message
    [call] = message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "patch", PATCH)
    with weather.stream(CHAT, messages=user("Patch!"), tools=tools) as events:
        *chunks, _ = events
    pieces = [c["custom"] for e in chunks for c in e["choices"][0]["delta"].get("tool_calls", ())]
    assert "".join(piece["input"] for piece in pieces) == PATCH and len(pieces) > 2
    history = [*user("Patch!"), message.to_dict(), {"role": "tool", "content": "Done"}]
    assert PATCH in weather.post("/apply-template", messages=history, tools=tools)["prompt"]


def test_allowed_tools_narrow_the_choice(scripted):
    other = {"type": "function", "function": {"name": "write"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS}}
    fields = {"messages": user("Read."), "tools": [other, *TOOLS], "tool_choice": choice}
    assert '"write"' not in scripted.post("/apply-template", **fields)["prompt"]
    assert scripted.post(CHAT, **fields)["choices"][0]["finish_reason"] == "tool_calls"
    choice["allowed_tools"] = {"mode": "auto", "tools": [other]}
    message = scripted.post(CHAT, **fields, max_tokens=100)["choices"][0]["message"]
    assert message["tool_calls"][0]["function"]["name"] == "write"


@pytest.mark.parametrize(("strict", "status"), [(None, 200), (True, 400)])
def test_only_a_strict_schema_is_refused_for_what_no_grammar_can_hold(scripted, strict, status):
    class Basket(pydantic.BaseModel):
        tags: set[str]
        counts: dict[Literal["a", "b"], int]
        price: Decimal

    named = {"name": "basket", "schema": Basket.model_json_schema(), "strict": strict}
    format = {"type": "json_schema", "json_schema": named}
    body = {"messages": user("6*7?"), "response_format": format, "max_tokens": 1}
    assert scripted.http.post(CHAT, json=body).status_code == status


def test_a_stream_has_openais_order(scripted):
    options = {"include_usage": True}
    with scripted.stream(CHAT, messages=user("6*7?"), stream_options=options) as events:
        first, *middle, last, usage, done = events
    assert first["choices"][0]["delta"]["role"] == "assistant"
    assert {chunk["choices"][0]["finish_reason"] for chunk in (first, *middle)} == {None}
    assert last["choices"][0]["finish_reason"] == "stop"
    assert (usage["choices"], done) == ([], "[DONE]")
    assert {(c["id"], c["object"]) for c in (first, *middle, last, usage)} == {
        (first["id"], "chat.completion.chunk")
    }
    assert usage["timings"]["predicted_n"] == usage["usage"]["completion_tokens"]
    assert "🦙" in [chunk["choices"][0]["delta"].get("content", "").strip() for chunk in middle]


@both_ways
def test_logprobs_keep_the_bytes_of_a_split_character(scripted, ask):
    entries = ask(scripted, "6*7?", logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert ANSWER.encode() in b"".join(bytes(entry.bytes) for entry in entries)
    assert all(len(entry.top_logprobs) == 2 for entry in entries)
    assert all(entry.top_logprobs[0].bytes == entry.bytes for entry in entries)


@both_ways
def test_n_choices_count_their_prompt_once(hybrid, ask):
    one = whole(hybrid, "Hi", max_tokens=12, seed=5, temperature=3)
    three = ask(hybrid, "Hi", max_tokens=12, seed=5, temperature=3, n=3)
    texts = [choice.message.content for choice in three.choices]
    assert [(c.index, c.finish_reason) for c in three.choices] == [(i, "length") for i in range(3)]
    assert len(set(texts)) == 3 and texts[0] == one.choices[0].message.content
    assert three.usage.prompt_tokens == one.usage.prompt_tokens
    assert three.usage.completion_tokens == 36


def test_token_ids_and_running_timings_come_on_request(hybrid):
    fields = {"return_token_ids": True, "timings_per_token": True, "temperature": 0}
    with hybrid.stream(CHAT, messages=user("Hi"), max_tokens=8, **fields) as events:
        _, *chunks, _ = events
    ids = [id for chunk in chunks for id in chunk["choices"][0]["token_ids"]]
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert (
        len(ids) == 8 and hybrid.post("/detokenize", tokens=ids)["content"].strip() == text.strip()
    )
    counts = [chunk["timings"]["predicted_n"] for chunk in chunks]
    assert counts == sorted(counts) and counts[0] < counts[-1] == 8


@both_ways
def test_a_real_model_answers(smol, ask):
    reply = ask(smol, "What is the capital of France?", temperature=0, max_tokens=12)
    assert "Paris" in reply.choices[0].message.content


def test_a_real_model_fills_a_pydantic_model(smol):
    class Verdict(pydantic.BaseModel):
        is_city: bool

    reply = smol.openai.chat.completions.parse(
        model="any", messages=user("Is Paris a city?"), response_format=Verdict, max_tokens=40
    )
    assert isinstance(reply.choices[0].message.parsed, Verdict)
