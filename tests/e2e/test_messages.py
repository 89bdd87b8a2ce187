import itertools
import json
import re

import anthropic
import httpx
import pytest

from tests.support.server import Server
from tests.support.weather import KEY, SCHEMA, SCRIPT, anthropic_client

WEATHER = {"name": "weather", "input_schema": SCHEMA}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.fixture(scope="module")
def api(weather):
    return anthropic_client(weather).messages


def user(content):
    return {"role": "user", "content": content}


def ask(api, *history, max_tokens=1000, **fields):
    turns = [user(turn) if isinstance(turn, str) else turn for turn in history]
    return api.create(model="claude-any", max_tokens=max_tokens, messages=turns, **fields)


def test_a_stream_has_the_full_sequence_of_events(api):
    events = list(ask(api, "Weather?", tools=[WEATHER], stream=True))
    kinds = (e.delta.type if e.type == "content_block_delta" else e.type for e in events)
    assert [kind for kind, _ in itertools.groupby(kinds)] == [
        "message_start",
        *("content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop"),
        *("content_block_start", "input_json_delta", "content_block_stop") * 2,
        "message_delta",
        "message_stop",
    ]
    assert [e.index for e in events if e.type == "content_block_start"] == [0, 1, 2, 3]


def test_the_first_event_splits_the_prompt_into_cached_and_new(api):
    history = [user("Some words first. " * 20 + "Hello")]
    ask(api, *history)
    start, *_, end, _ = ask(api, *history, stream=True)
    counted = api.count_tokens(model="any", messages=history).input_tokens
    for usage in (start.message.usage, end.usage):
        assert usage.input_tokens + usage.cache_read_input_tokens == counted
        assert usage.cache_read_input_tokens > 0.9 * counted


def test_claude_code_s_changing_header_and_late_system_message_keep_the_cache(api):
    def system(nonce):
        header = f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};"
        rules = {"type": "text", "text": "Be brief. " * 50, "cache_control": {"type": "ephemeral"}}
        return [{"type": "text", "text": header}, rules]

    first = ask(api, "Hello", system=system("00001"))
    echo = {"role": "assistant", "content": first.content}
    late = {"role": "system", "content": "The date has changed."}
    second = ask(api, "Hello", echo, late, "Hello", system=system("00002"))
    assert second.content[-1].text == "Hi there. Bye."
    assert second.usage.cache_read_input_tokens > 500


@pytest.mark.parametrize(
    ("thinking", "thought"),
    [
        ({"type": "adaptive"}, "A greeting."),
        ({"type": "enabled", "budget_tokens": 500}, "A greeting."),
        ({"type": "enabled", "budget_tokens": 5}, "A gre"),
        ({"type": "disabled"}, ""),
    ],
)
def test_thinking_follows_the_request(api, thinking, thought):
    reply = ask(api, "Hello", thinking=thinking)
    assert "".join(b.thinking for b in reply.content if b.type == "thinking") == thought


def test_an_omitted_thought_travels_in_its_signature(api):
    def length(display):
        thinking = {"type": "adaptive", "display": display}
        reply = ask(api, "Weather?", tools=[WEATHER], thinking=thinking)
        assert (reply.content[0].thinking == "") == (display == "omitted")
        results = [{"type": "tool_result", "tool_use_id": call.id} for call in reply.content[2:]]
        history = [user("Weather?"), {"role": "assistant", "content": reply.content}, user(results)]
        return api.count_tokens(model="any", messages=history).input_tokens

    assert length("omitted") == length("summarized")


def test_why_a_reply_ended(api):
    stopped = ask(api, "Hello", stop_sequences=[" Bye"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " Bye")
    assert stopped.content[-1].text == "Hi there."
    cut = ask(api, "Weather?", tools=[WEATHER], max_tokens=64)
    assert (cut.stop_reason, cut.content[-1].input) == ("max_tokens", {})
    room = 4096 - api.count_tokens(model="any", messages=[user("Hello")]).input_tokens
    assert ask(api, "x" * (room - 5) + "Hello").stop_reason == "model_context_window_exceeded"


def test_tool_choice_and_output_format_bind_the_model(api):
    choice = {"type": "tool", "name": "weather", "disable_parallel_tool_use": True}
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    reply = ask(api, "Weather?", tools=[hosted, WEATHER], tool_choice=choice)
    assert [block.name for block in reply.content if block.type == "tool_use"] == ["weather"]
    schema = SCHEMA | {"properties": {"city": {"const": "Kyiv"}}, "additionalProperties": False}
    reply = ask(api, "Where?", output_config={"format": {"type": "json_schema", "schema": schema}})
    assert json.loads(reply.content[-1].text) == {"city": "Kyiv"}


def test_an_image_does_not_end_the_conversation(api):
    first = ask(api, "Weather?", tools=[WEATHER])
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": content}
        for call, content in zip(first.content[2:], ([IMAGE], "sunny"), strict=True)
    ]
    history = (user([IMAGE]), {"role": "assistant", "content": first.content}, user(results))
    assert ask(api, *history, tools=[WEATHER]).content[-1].text == "Rain, then sun."
    attached = user([IMAGE, {"type": "text", "text": "Hello"}])
    assert ask(api, attached).content[-1].text == "Hi there. Bye."


def test_a_request_for_a_hosted_tool_alone_is_refused(api):
    with pytest.raises(anthropic.BadRequestError, match="needs 'web_search_20250305'"):
        ask(api, "Hello", tools=[{"type": "web_search_20250305", "name": "web_search"}])


def test_an_effort_without_thinking_asks_for_no_thought(api):
    reply = ask(api, "Hello", output_config={"effort": "high"})
    assert [block.type for block in reply.content] == ["text"]


@pytest.mark.parametrize(
    ("flags", "thought"), [(("--reasoning", "off"), ""), (("--reasoning-budget", 5), "A gre")]
)
def test_claude_code_s_standing_effort_yields_to_the_flags(scripted_model, flags, thought):
    standing = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    with Server(scripted_model(SCRIPT), "-c", 1024, "--temp", 0, *flags) as server:
        reply = ask(anthropic_client(server).messages, "Hello", max_tokens=40, **standing)
    assert "".join(b.thinking for b in reply.content if b.type == "thinking") == thought


def test_a_schema_that_no_grammar_can_hold_is_relaxed(api):
    schema = SCHEMA | {"propertyNames": {"enum": ["city"]}}
    reply = ask(api, "Where?", output_config={"format": {"type": "json_schema", "schema": schema}})
    assert json.loads(reply.content[-1].text) == {"city": "Lima"}


def test_a_tool_that_is_loaded_later_is_called_and_keeps_the_cache(api):
    search = WEATHER | {"name": "tool_search"}
    first = ask(api, "Search!", tools=[search])
    reference = {"type": "tool_reference", "tool_name": "goals__get"}
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": [reference]}
    history = ("Search!", {"role": "assistant", "content": first.content}, user([result]), "Goal?")
    late = WEATHER | {"name": "goals__get", "defer_loading": True}
    second = ask(api, *history, tools=[late, search])
    assert second.content[-1].name == "goals__get"
    earlier = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens > 0.95 * earlier


def test_overflow_is_worded_so_that_claude_code_compacts(api):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ask(api, "x" * 5000, stream=True)
    error = anthropic.types.ErrorResponse.model_validate(refusal.value.body).error
    assert error.type == "invalid_request_error"
    assert re.match(r"prompt is too long: \d+ tokens > 4096 maximum", error.message)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"x-api-key": KEY}, 200),
        ({"authorization": f"Bearer {KEY}"}, 200),
        ({"x-api-key": "wrong"}, 401),
    ],
)
def test_a_key_comes_in_either_header(weather, headers, status):
    url = f"{weather.url}/v1/messages/count_tokens?beta=true"
    reply = httpx.post(url, json={"messages": [user("Hi")]}, headers=headers, trust_env=False)
    assert reply.status_code == status
    if status == 401:
        error = anthropic.types.ErrorResponse.model_validate(reply.json()).error
        assert error.type == "authentication_error"
