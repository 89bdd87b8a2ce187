"""SmolLM3-3B thinks, calls tools and fills schemas, through the official SDKs. All is greedy."""

import json

import pytest

from tests.support.weather import SCHEMA, anthropic_client

pytestmark = pytest.mark.timeout(1800)

OFF = {"chat_template_kwargs": {"enable_thinking": False}}
MARKUP = ("<think>", "</think>", "<tool_call>", "<|im_", "assistant\n")
WEATHER = {"name": "get_weather", "description": "The temperature in a city", "parameters": SCHEMA}
HOME = {
    "name": "get_home",
    "description": "The city in which a person lives",
    "parameters": {
        "type": "object",
        "properties": {"name": {"type": "string"}},
        "required": ["name"],
    },
}
RESULTS = {
    ("get_home", "Ada Berg"): '{"name": "Ada Berg", "city": "Bergen"}',
    ("get_weather", "Bergen"): "The temperature in Bergen is -7 °C.",
}
CELSIUS = {
    "type": "json_schema",
    "json_schema": {
        "name": "temperature",
        "schema": {
            "type": "object",
            "properties": {"celsius": {"type": "integer"}},
            "required": ["celsius"],
            "additionalProperties": False,
        },
    },
}
OSLO, SUM = "What is the weather in Oslo?", "What is 17 x 23?"


def chat(server, messages, tools=(), extra_body=None, **fields):
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if tools:
        fields["tools"] = [{"type": "function", "function": tool} for tool in tools]
    reply = server.openai.chat.completions.create(
        model="any", messages=messages, extra_body=extra_body, timeout=1500, **fields
    )
    print(reply.choices[0].message.to_dict(), reply.usage.to_dict())
    assert_clean(reply.choices[0].message.content or "")
    return reply


def assert_clean(answer):
    assert not [marker for marker in MARKUP if marker in answer], answer


def calls(message):
    return [
        (call.function.name, *json.loads(call.function.arguments).values())
        for call in message.tool_calls or ()
    ]


def test_a_task_of_thoughts_and_two_calls_is_served_from_the_cache(server):
    task = "Look up the city where Ada Berg lives, and then the temperature there. "
    task += "Once you have the temperature, call no more tools and tell me in one sentence."
    messages, made, known = [{"role": "user", "content": task}], [], 0
    # Allowed to call both tools at once, this model makes up the second call's city.
    fields = {"thinking_budget_tokens": 128, "parallel_tool_calls": False}
    # Left to choose, it often skips or repeats a call. So each turn's form is prescribed.
    turns = [{"tool_choice": {"type": "function", "function": {"name": n}}} for n, _ in RESULTS]
    for turn in [*turns, {"tool_choice": "none", "response_format": CELSIUS}]:
        reply = chat(server, messages, [HOME, WEATHER], fields, **turn)
        message, usage = reply.choices[0].message, reply.usage
        # All of the last prompt and of the last reply, but for its end.
        assert usage.prompt_tokens_details.cached_tokens >= known - 2
        known = usage.total_tokens
        messages.append(message.to_dict())
        if not message.tool_calls:
            break
        for call, key in zip(message.tool_calls, calls(message), strict=True):
            made.append(key)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": RESULTS[key]})
    assert made == list(RESULTS)
    assert messages[1]["reasoning_content"]
    assert "-7" in message.content


def test_a_call_without_a_thought(server):
    [choice] = chat(server, OSLO, [WEATHER], OFF).choices
    assert (calls(choice.message), choice.finish_reason) == (
        [("get_weather", "Oslo")],
        "tool_calls",
    )


@pytest.mark.parametrize("parallel, cities", [(True, ["Oslo", "Lima"]), (False, ["Oslo"])])
def test_parallel_calls(server, parallel, cities):
    question = "Get the weather in Oslo and in Lima."
    reply = chat(server, question, [WEATHER], OFF, parallel_tool_calls=parallel)
    assert calls(reply.choices[0].message) == [("get_weather", city) for city in cities]


def test_a_required_call_follows_a_cut_thought(server):
    reply = chat(server, OSLO, [WEATHER], {"thinking_budget_tokens": 12}, tool_choice="required")
    assert calls(reply.choices[0].message) == [("get_weather", "Oslo")]


def test_a_thought_at_its_budget_gives_way_to_an_answer(server):
    reply = chat(server, SUM, (), {"thinking_budget_tokens": 40}, max_tokens=400)
    assert reply.usage.completion_tokens_details.reasoning_tokens == 40
    assert "391" in reply.choices[0].message.content


@pytest.mark.parametrize("thinking", [OFF, {"thinking_budget_tokens": 16}])
def test_a_schema(server, thinking):
    shape = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    question = "Name the capital of Peru, as JSON."
    reply = chat(server, question, (), thinking, response_format=shape)
    assert json.loads(reply.choices[0].message.content) == {"city": "Lima"}


def test_a_round_on_messages(server):
    tool = {"name": "get_weather", "description": WEATHER["description"], "input_schema": SCHEMA}
    messages = [{"role": "user", "content": OSLO}]

    def step():
        with anthropic_client(server).messages.stream(
            model="any",
            messages=messages,
            tools=[tool],
            max_tokens=400,
            thinking={"type": "enabled", "budget_tokens": 32},
        ) as stream:
            print(reply := stream.get_final_message())
        return reply

    first = step()
    thought, *_, call = first.content
    assert (thought.type, call.name, call.input) == ("thinking", "get_weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "-7 °C"}
    messages += (
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    )
    second, used = step(), first.usage
    known = used.input_tokens + used.cache_read_input_tokens + used.output_tokens
    assert second.usage.cache_read_input_tokens >= known - 1
    assert "-7" in second.content[-1].text
    assert_clean(second.content[-1].text)


def test_a_round_on_responses(server):
    def step(**fields):
        tools = [{"type": "function", **WEATHER}]
        print(reply := server.openai.responses.create(model="any", tools=tools, **fields))
        return reply

    first = step(input=OSLO, reasoning={"effort": "none"})
    call = first.output[-1]
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "-7 °C"}
    second = step(input=[result], previous_response_id=first.id, reasoning={"effort": "none"})
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    assert "-7" in second.output_text
    assert_clean(second.output_text)
