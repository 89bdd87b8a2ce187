import itertools
import json

import openai
import pytest

from tests.support.weather import OTHER_KEY, PATCH, SCHEMA, openai_client

WEATHER = {"type": "function", "name": "weather", "parameters": SCHEMA}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


@pytest.fixture(scope="module")
def api(weather):
    return openai_client(weather).responses


def outputs(*calls):
    pairs = zip(calls, ("rainy", "sunny"), strict=True)
    return [{"type": "function_call_output", "call_id": c.call_id, "output": o} for c, o in pairs]


def test_a_stream_has_the_full_sequence_of_events(api):
    events = list(api.create(model="any", input="Weather?", tools=[WEATHER], stream=True))
    names = [name for name, _ in itertools.groupby(e.type.split(".", 1)[1] for e in events)]

    def item(kind, *, part):
        inner = [f"{kind}.delta", f"{kind}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if part else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert [name for name in names[2:] if name != "in_progress"] == [
        *item("reasoning_text", part=True),
        *item("output_text", part=True),
        *item("function_call_arguments", part=False) * 2,
        "completed",
    ]
    assert names[:2] == ["created", "in_progress"]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    final = events[-1].response
    assert [e.item for e in events if e.type == "response.output_item.done"] == final.output
    for index, call in enumerate(final.output[2:], 2):
        own = [e for e in events if e.type.endswith(".delta") and e.output_index == index]
        assert "".join(event.delta for event in own) == call.arguments
        assert {event.item_id for event in own} == {call.id}


def test_a_client_that_asks_for_a_summary_gets_the_thought_in_it(api):
    asked = {"model": "any", "input": "Hello", "reasoning": {"summary": "auto"}}
    events = list(api.create(**asked, stream=True))
    summary = [e for e in events if e.type.startswith("response.reasoning_summary_")]
    names = [name for name, _ in itertools.groupby(e.type.split("summary_")[1] for e in summary)]
    assert names == ["part.added", "text.delta", "text.done", "part.done"]
    assert "".join(event.delta for event in summary[1:-2]) == "A greeting."
    for thought in (events[-1].response.output[0], api.create(**asked).output[0]):
        assert thought.summary[0].text == thought.content[0].text == "A greeting."


def test_progress_comes_on_request(api):
    extra = {"return_progress": True, "cache_prompt": False}
    *events, last = api.create(model="any", input="Hello", stream=True, extra_body=extra)
    reports = [event.prompt_progress for event in events if "prompt_progress" in event.model_extra]
    assert reports[-1]["processed"] == reports[-1]["total"] == last.response.usage.input_tokens


def test_a_namespaced_call_comes_back_in_its_namespace(api):
    group = {"type": "namespace", "name": "goals", "description": "Goals."}
    tools = [{"type": "web_search"}, group | {"tools": [WEATHER | {"name": "get"}]}]
    call = api.create(model="any", input="Goal?", tools=tools).output[-1]
    assert (call.type, call.namespace, call.name) == ("function_call", "goals", "get")


@pytest.mark.parametrize(
    "format",
    [
        {"type": "text"},
        {"type": "grammar", "syntax": "lark", "definition": 'start: "put " /[^<]+/'},
        {"type": "grammar", "syntax": "regex", "definition": "put [^</]+"},
    ],
)
def test_a_custom_tool_gets_its_text_unescaped(api, format):
    tools = [{"type": "custom", "name": "patch", "format": format}]
    events = list(api.create(model="any", input="Patch!", tools=tools, stream=True))
    deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    call = events[-1].response.output[-1]
    assert (call.type, call.input) == ("custom_tool_call", PATCH)
    assert "".join(deltas) == PATCH and len(deltas) > 1


def test_a_custom_tool_s_grammar_overrules_the_model(api):
    format = {"type": "grammar", "syntax": "lark", "definition": 'start: "undo " "1"'}
    tools = [{"type": "custom", "name": "patch", "format": format}]
    choice = {"type": "custom", "name": "patch"}
    reply = api.create(model="any", input="Patch!", tools=tools, tool_choice=choice)
    assert reply.output[-1].input == "undo 1"


def test_a_tool_that_a_search_finds_is_called_and_keeps_the_cache(api):
    search = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
    *_, last = api.create(model="any", input="Search!", tools=[search], stream=True)
    first, call = last.response, last.response.output[-1]
    assert (call.type, call.execution) == ("tool_search_call", "client")
    assert call.arguments == {"city": "Rome"}
    group = {"type": "namespace", "name": "goals", "description": "Goals."}
    group["tools"] = [WEATHER | {"name": "get", "defer_loading": True}]
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [group]}
    later = [found, {"role": "user", "content": "Goal?"}]
    second = api.create(model="any", previous_response_id=first.id, input=later, tools=[search])
    assert (second.output[-1].namespace, second.output[-1].name) == ("goals", "get")
    assert second.usage.input_tokens_details.cached_tokens > 0.95 * first.usage.input_tokens


@pytest.mark.parametrize(
    ("choice", "called"),
    [
        ("auto", "goals__get"),
        ({"type": "allowed_tools", "mode": "auto", "tools": [WEATHER]}, "weather"),
    ],
)
def test_a_call_keeps_its_name_unless_the_client_allows_only_others(api, choice, called):
    asked = {"tools": [WEATHER], "tool_choice": choice, "max_output_tokens": 100}
    assert api.create(model="any", input="Goal?", **asked).output[-1].name == called


def test_text_format_shapes_the_answer(api):
    schema = SCHEMA | {"properties": {"city": {"enum": ["Kyiv"]}}, "additionalProperties": False}
    format = {"type": "json_schema", "name": "place", "schema": schema, "strict": True}
    reply = api.create(model="any", input="Where?", text={"format": format}, max_output_tokens=200)
    assert json.loads(reply.output_text) == {"city": "Kyiv"}


def test_effort_none_turns_thinking_off(api):
    reply = api.create(model="any", input="Hello", reasoning={"effort": "none"})
    assert [item.type for item in reply.output] == ["message"]
    assert reply.output_text == "Hi."


def test_a_reply_that_is_cut_off_is_incomplete(api):
    *_, last = api.create(model="any", input="Hello", max_output_tokens=20, stream=True)
    assert last.type == "response.incomplete"
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert [item.status for item in last.response.output] == ["completed", "incomplete"]


def test_every_way_of_going_on_gives_the_same_prompt(api):
    asked = {"model": "any", "tools": [WEATHER]}
    first = api.create(**asked, input="Weather?", include=["reasoning.encrypted_content"])
    thought, *rest = first.output
    user, results = {"role": "user", "content": "Weather?"}, outputs(*rest[1:])
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]

    def count(**fields):
        return api.input_tokens.count(**asked, **fields).input_tokens

    second = api.create(**asked, previous_response_id=first.id, input=results)
    assert second.output_text == "Rain, then sun."
    whole = second.usage.input_tokens
    assert count(input=[user, *first.output, *results]) == whole
    assert count(input=[user, sealed, *rest, *results]) == whole
    assert count(input=[user, *references, *results]) == whole
    assert count(input=[user, *rest, *results]) == whole - len("Two cities.")


def test_a_stored_response_is_its_owner_s_until_it_is_deleted(weather, api):
    *_, last = api.create(model="any", input="Hello", stream=True)
    first = last.response
    assert api.retrieve(first.id) == first
    with pytest.raises(openai.NotFoundError):
        openai_client(weather, OTHER_KEY).responses.retrieve(first.id)
    second = api.create(model="any", input="Hello", previous_response_id=first.id)
    api.delete(first.id)
    with pytest.raises(openai.NotFoundError) as refusal:
        api.create(model="any", input="Hello", previous_response_id=first.id)
    assert refusal.value.param == "previous_response_id"
    third = api.create(model="any", input="Hello", previous_response_id=second.id, store=False)
    assert third.usage.input_tokens > second.usage.input_tokens > first.usage.input_tokens
    with pytest.raises(openai.NotFoundError):
        api.retrieve(third.id)


def test_an_image_in_a_tool_result_does_not_end_the_conversation(api):
    first = api.create(model="any", input="Weather?", tools=[WEATHER])
    results = outputs(*first.output[2:])
    results[0]["output"] = [IMAGE]
    second = api.create(model="any", previous_response_id=first.id, input=results, tools=[WEATHER])
    assert second.output_text == "Rain, then sun."


def test_overflow_has_the_code_that_codex_knows(api):
    with pytest.raises(openai.BadRequestError) as refusal:
        api.create(model="any", input="x" * 5000, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    assert api.input_tokens.count(model="any", input="x" * 5000).input_tokens > 5000


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"input": [{"role": "robot", "content": "Hi"}]}, "input[0].role"),
        ({"input": [{"type": "function_call", "call_id": "a"}]}, "input[0].name"),
        ({"input": [{"type": "compaction", "encrypted_content": "?"}]}, "input[0]"),
        ({"input": [{"type": "input_text", "text": "Hi"}]}, "input[0]"),
        ({"input": []}, "input"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].name"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"background": True}, "background"),
        ({"n": 2}, "n"),
    ],
)
def test_a_refusal_names_its_field(weather, fields, param):
    reply = weather.http.post("/responses", json={"input": "Hello"} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
