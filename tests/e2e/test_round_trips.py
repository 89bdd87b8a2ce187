"""The official SDKs call two tools and return the results, on each of the three protocols."""

import json
from typing import NamedTuple

import pytest

from tests.support.weather import SCHEMA, anthropic_client, openai_client

RESULTS = ("rainy", "sunny")


class Step(NamedTuple):
    thought: str
    text: str
    calls: list[tuple[str, dict]]
    prompt: int
    cached: int


def chat(server, streamed):
    completions = openai_client(server).chat.completions
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    history = [{"role": "user", "content": "Weather?"}]
    while True:
        request = {"model": "any", "messages": history, "tools": tools}
        if streamed:
            with completions.stream(**request, stream_options={"include_usage": True}) as stream:
                reply = stream.get_final_completion()
        else:
            reply = completions.create(**request)
        message, usage = reply.choices[0].message, reply.usage
        calls = message.tool_calls or []
        yield Step(
            message.reasoning_content,
            message.content,
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
        )
        history.append(message.model_dump())
        for call, result in zip(calls, RESULTS, strict=True):
            history.append({"role": "tool", "tool_call_id": call.id, "content": result})


def responses(server, streamed):
    api = openai_client(server).responses
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    history = [{"role": "user", "content": "Weather?"}]
    while True:
        request = {"model": "any", "input": history, "tools": tools, "store": False}
        if streamed:
            with api.stream(**request) as stream:
                reply = stream.get_final_response()
        else:
            reply = api.create(**request)
        calls = [item for item in reply.output if item.type == "function_call"]
        yield Step(
            reply.output[0].content[0].text,
            reply.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            reply.usage.input_tokens,
            reply.usage.input_tokens_details.cached_tokens,
        )
        history += reply.output
        for call, result in zip(calls, RESULTS, strict=True):
            history.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )


def messages(server, streamed):
    api = anthropic_client(server).messages
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    history = [{"role": "user", "content": "Weather?"}]
    while True:
        request = {"model": "any", "messages": history, "tools": tools, "max_tokens": 1000}
        if streamed:
            with api.stream(**request) as stream:
                reply = stream.get_final_message()
        else:
            reply = api.create(**request)
        thought, text, *calls = reply.content
        assert reply.stop_reason == ("tool_use" if calls else "end_turn")
        yield Step(
            thought.thinking,
            text.text,
            [(call.name, call.input) for call in calls],
            reply.usage.input_tokens + reply.usage.cache_read_input_tokens,
            reply.usage.cache_read_input_tokens,
        )
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": result}
            for call, result in zip(calls, RESULTS, strict=True)
        ]
        history += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results},
        ]


@pytest.mark.parametrize("streamed", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("protocol", [chat, responses, messages])
def test_two_calls_and_their_results(weather, protocol, streamed):
    steps = protocol(weather, streamed)
    first, second = next(steps), next(steps)
    calls = [("weather", {"city": "Oslo"}), ("weather", {"city": "Zürich"})]
    assert first[:3] == ("Two cities.", "Looking.", calls)
    assert second[:3] == ("Both known.", "Rain, then sun.", [])
    assert second.cached >= first.prompt


def test_all_protocols_give_the_model_the_same_prompt(weather):
    seconds = []
    for protocol in (chat, responses, messages):
        steps = protocol(weather, False)
        next(steps)
        seconds.append(next(steps))
    assert len({step.prompt for step in seconds}) == 1
    assert all(step.cached > step.prompt - 16 for step in seconds[1:])
