"""What a live server cannot be made to do on cue: long silences, failures and odd splits."""

import json

import anthropic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from slotwise.core.errors import RequestError
from slotwise.core.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Finished,
    Reasoning,
    Started,
    Text,
    Usage,
)
from slotwise.core.messages import Prompt
from slotwise.protocols.anthropic import reply
from slotwise.protocols.anthropic.request import MessagesBody
from slotwise.protocols.blocks import decode_reasoning, encode_reasoning
from slotwise.protocols.body import convert
from slotwise.protocols.openai.tools import InputReader
from slotwise.protocols.responses.reply import ResponsesWriter
from slotwise.protocols.responses.request import ResponsesBody
from slotwise.protocols.responses.store import ResponseStore
from slotwise.protocols.turn import Turn
from slotwise.protocols.writer import ServingConfig

SERVING = ServingConfig("model", "build", None)
END = Finished("end", Usage(3, 0, 1, 0, 0.1, 0.1))


def parsed(frames):
    return [json.loads(line[6:]) for line in frames.split(b"\n") if line.startswith(b"data: ")]


def names(frames):
    return [event["type"] for event in parsed(frames)]


def message():
    body = convert({"messages": [{"role": "user", "content": "Hi"}]}, MessagesBody)
    writer = reply.MessagesWriter(body, SERVING)
    assert writer.begin([Prompt([1, 2, 3])]) == b""
    return writer


def response():
    return ResponsesWriter(ResponsesBody(input="Hi"), SERVING, ResponseStore(), "")


def test_a_queued_message_starts_once_and_pings():
    writer = message()
    assert names(writer.keep_alive()) == ["message_start", "ping"]
    assert writer.frames(0, Started(0, 3, 0, 9.0)) == b""
    writer.frames(0, Reasoning("Hm"))
    ping, delta = parsed(writer.keep_alive())
    assert (ping["type"], delta["delta"]) == ("ping", {"type": "thinking_delta", "thinking": ""})


def test_a_long_wait_opens_the_text_block_early(monkeypatch):
    monkeypatch.setattr(reply, "EMPTY_BLOCK_SECONDS", 0)
    writer = message()
    assert names(writer.keep_alive())[2:] == ["content_block_start", "content_block_delta"]
    assert names(writer.frames(0, Text("Hi"))) == ["content_block_delta"]


def test_a_message_fails_in_anthropic_s_shape():
    frames = message().fail(RequestError("the worker died", status=500))
    assert frames.startswith(b"event: error\n")
    assert anthropic.types.ErrorResponse.model_validate(*parsed(frames)).error.type == "api_error"


def test_a_response_s_keep_alive_and_failure_are_typed_events():
    writer = response()
    frames = writer.keep_alive() + writer.fail(RequestError("the worker died", status=500))
    alive, failed = map(TypeAdapter(ResponseStreamEvent).validate_python, parsed(frames))
    assert (alive.type, failed.response.error.message) == (
        "response.in_progress",
        "the worker died",
    )


def test_a_call_without_an_end_is_incomplete_though_the_turn_is_over():
    writer = response()
    writer.frames(0, CallStart(0, "f"))
    assert parsed(writer.frames(0, END))[-1]["item"]["status"] == "incomplete"


def test_a_whole_reply_has_the_blocks_of_its_stream_in_their_order():
    call = [CallStart(0, "f"), CallArguments(0, "{}"), CallEnd(0)]
    events = [Reasoning("Hm"), Text("A"), *call, Text("B"), Text("C"), Reasoning("Oh"), END]
    turn, streaming = Turn(), message()
    for event in events:
        turn.add(event)
    sent = parsed(b"".join(streaming.frames(0, event) for event in events))
    opened = [event["content_block"]["type"] for event in sent if "content_block" in event]
    content = message().whole([turn])["content"]
    assert opened == ["thinking", "text", "tool_use", "text", "thinking"]
    assert [block["type"] for block in content] == opened
    assert (content[1]["text"], content[3]["text"]) == ("A", "BC")
    output = response().whole([turn])["output"]
    types = ["reasoning", "message", "function_call", "message", "reasoning"]
    assert [item["type"] for item in output] == types


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.text(st.sampled_from('a"\\/\nué🦙\x01'), max_size=12), st.booleans(), st.integers(1, 7))
def test_a_custom_tool_s_text_survives_any_split(text, escaped, size):
    arguments, reader = (
        json.dumps({"input": text, "more": "x"}, ensure_ascii=escaped),
        InputReader(),
    )
    pieces = [reader.feed(arguments[at : at + size]) for at in range(0, len(arguments), size)]
    assert ("".join(pieces), reader.rest()) == (text, "")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a\\nb"}', "a\nb"),
        ('{"a": "1", "b": "2"}', '{"a": "1", "b": "2"}'),
        ('{"input": "a\\ud83d b"}', "a\ufffd b"),
        ('{"input": "cut\\u00', "cut"),
    ],
)
def test_a_custom_tool_s_text_in_another_shape(arguments, text):
    reader = InputReader()
    assert reader.feed(arguments) + reader.rest() == text


def test_only_reasoning_that_we_encoded_is_decoded(notices):
    assert decode_reasoning(encode_reasoning("Zürich\n")) == "Zürich\n"
    others = (None, "gAAAAAB=", "slotwise.a", "slotwise.é")
    assert [decode_reasoning(each) for each in others] == [""] * 4
    assert notices.text.count("another server encrypted") == 1
