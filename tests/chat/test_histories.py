"""Whatever agents send renders, under every real template and our own."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.chat.templates.adapter import TemplateAdapter
from slotwise.chat.templates.jinja import Template
from slotwise.core.messages import Message, Parts, Tool, ToolCall
from tests.support.chats import (
    GLM,
    NEM,
    OSS,
    Q35,
    QC,
    READ,
    ROUND,
    assistant,
    calling,
    result,
    system,
    user,
)

GEMMA = "google-gemma-4-31B-it"


def marks(messages):
    return re.findall(
        r"m\d+m", repr([(m.content, [c.arguments for c in m.calls]) for m in messages])
    )


def test_tools_are_described(everywhere):
    def check(speaker):
        text = speaker.text(user())
        assert "Reads a file." in text
        assert "path" in text

    everywhere(check)


def test_a_tool_needs_no_description_or_parameters(everywhere):
    def check(speaker):
        assert "now_utc" in speaker.text(user(), tools=(Tool("now_utc"),))

    everywhere(check)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "properties": {"odd": {"anyOf": [{"not": {}}]}, "b": True}},
        {"type": "object", "properties": {"odd": {"$ref": "#/$defs/Gone"}}, "required": None},
        {"type": "object", "properties": {"odd": {"type": ["array", "null"], "items": True}}},
        {"type": "object", "properties": {"odd": {"type": "array"}, "b": {"type": "object"}}},
        {"type": "object", "properties": {"odd": {"description": None, "enum": [1, None, {}]}}},
        {"type": "object", "properties": {"odd": {"type": 3, "default": [], "oneOf": 1}}},
    ],
)
def test_no_schema_is_too_odd_to_describe(everywhere, schema):
    def check(speaker):
        text = speaker.text(user(), tools=(READ, Tool("f", "Does it.", schema)))
        assert [word for word in ("Reads a file.", "Does it.", "odd") if word not in text] == []
        assert text.count("as JSON Schema:") <= 1  # the other tool is left as it was

    everywhere(check)


ODD_HISTORIES = {
    "a call first": [system("m1m"), calling("m2m"), result("m2m", "m3m"), user("m4m")],
    "developer": [Message("developer", "m1m"), user("m2m")],
    "system and developer": [system("m1m"), Message("developer", "m2m"), user("m3m")],
    "system during a round": [system("m1m"), user("m2m"), calling("m3m"), result("m3m", "m4m")],
    "system after an answer": [user("m1m"), assistant("m2m"), system("m3m"), user("m4m")],
    "only a system message": [system("m1m")],
    "no user": [calling("m1m"), result("m1m", "m2m")],
    "greeting first": [system("m1m"), assistant("m2m"), user("m3m")],
    "two users": [user("m1m"), user("m2m")],
    "two assistants": [user("m1m"), assistant("m2m"), assistant("m3m"), user("m4m")],
    "empty turn": [user("m1m"), assistant(""), user("m2m")],
    "text with a call": [user(), calling("m1m", text="m2m", reasoning="Plan X"), result("m1m")],
    "text, then a call": [user(), assistant("m1m"), calling("m2m"), result("m2m", "m3m")],
    "parallel": [user(), calling("m1m", "m2m"), result("m1m", "m3m"), result("m2m", "m4m")],
    "user after a result": [user(), calling("m1m"), result("m1m", "m2m"), user("m3m")],
    "unanswered call": [user("m1m"), calling("m2m"), user("m3m")],
    "result of no call": [user("m1m"), result("gone", "m2m")],
    "result with a wrong id": [user(), calling("m1m"), result("other", "m2m")],
    "call at the end": [user("m1m"), calling("m2m")],
    "broken arguments": [user(), calling("a", arguments='{"path":"m1m'), result("a", "m2m")],
}


@pytest.mark.parametrize("name", ODD_HISTORIES)
def test_nothing_is_dropped(everywhere, name):
    def check(speaker):
        text = speaker.text(*ODD_HISTORIES[name])
        assert [mark for mark in marks(ODD_HISTORIES[name]) if mark not in text] == []

    everywhere(check)


KINDS = (
    system,
    user,
    assistant,
    lambda mark: Message("developer", mark),
    lambda mark: assistant(""),
    lambda mark: calling(mark),
    lambda mark: calling(mark, f"m9{mark[1:]}"),
    lambda mark: result("gone", mark),
)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(kinds=st.lists(st.tuples(st.sampled_from(KINDS), st.booleans()), min_size=1, max_size=7))
def test_any_order_of_messages_keeps_every_text(speakers, kinds):
    messages = []
    for number, (kind, answered) in enumerate(kinds):
        messages.append(message := kind(f"m{number}m"))
        messages += [result(call.id, f"m8{call.id[1:]}") for call in message.calls if answered]
    for name, speaker in speakers.items():
        text = speaker.text(*messages)
        assert [mark for mark in marks(messages) if mark not in text] == [], name


def test_a_late_system_message_stays_in_place(everywhere):
    earlier = (system("Be brief."), user(), calling("a", reasoning="Plan X"), result("a", "done"))

    def check(speaker):
        before, after = speaker.text(*earlier), speaker.text(*earlier, system("9000 remain."))
        end = before.rindex("done")
        assert after[:end] == before[:end]
        assert "9000 remain." in after[end:]

    everywhere(check)


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        " ",
        "null",
        "[1]",
        '"a"',
        "[" * 5000,
        '{"a": null, "b": [1.5, {"c": true}], "": {}}',
        '{"a":"\\ud83d"}',
    ],
)
def test_past_arguments_may_be_anything(everywhere, arguments):
    def check(speaker):
        tokens = speaker.prompt(
            user(), calling("a", arguments=arguments), result("a", "m1m")
        ).tokens
        assert "m1m" in speaker.spell(tokens)

    everywhere(check)


@pytest.mark.parametrize("name", [Q35, QC, NEM, GLM, OSS])
def test_empty_content_prints_no_none(speakers, name):
    assert "None" not in speakers[name].text(*ROUND)


@pytest.mark.parametrize("id", ["", "same"])
def test_results_without_ids_of_their_own_keep_their_order(everywhere, id):
    calls = (ToolCall(id, "read", '{"path": "a"}'), ToolCall(id, "read", '{"path": "b"}'))
    messages = (user(), Message("assistant", calls=calls), result(id, "m1m"), result(id, "m2m"))

    def check(speaker):
        assert re.findall(r"m\dm", speaker.text(*messages)) == ["m1m", "m2m"]

    everywhere(check)


def test_results_follow_the_order_of_their_calls(everywhere):
    first, second = result("a", "first"), result("b", "second")

    def check(speaker):
        start = (user(), calling("a", "b"))
        assert speaker.text(*start, second, first) == speaker.text(*start, first, second)

    everywhere(check)


@pytest.mark.parametrize("name", [Q35, NEM, GLM, OSS, "chatml-thinking"])
def test_replayed_reasoning_reaches_the_model(speakers, name):
    def text(**fields):
        return speakers[name].text(user(), calling("a", **fields), result("a"))

    expected = text(text="Looking.", reasoning="Plan X")
    assert "Plan X" in expected
    assert "Looking." in expected
    assert text(text="<think>\nPlan X\n</think>\n\nLooking.") == expected
    assert text(text="<think>Plan X</think>Looking.", reasoning="Plan X") == expected


@pytest.mark.parametrize("name, expected", [(Q35, "One.Two."), (QC, "One.\nTwo.")])
def test_parts_are_joined_as_the_template_joins_them(speakers, name, expected):
    parts = Parts("One.", "Two.")
    assert speakers[name].text(user(parts), assistant(parts)).count(expected) == 2


def test_no_user_turn_gets_an_empty_one(speakers):
    assert speakers[Q35].text(*ROUND[1:]) == speakers[Q35].text(user(""), *ROUND[1:])


def test_a_tag_that_is_never_closed_is_part_of_the_answer(everywhere):
    def check(speaker):
        assert "<think> opens it." in speaker.text(user(), assistant("<think> opens it."), user())

    everywhere(check)


def test_a_turn_is_opened_where_the_template_forgets_to(speakers):
    text = speakers[GEMMA].text(user(), calling("a", text="Looking."), result("a"))
    assert text.endswith("Looking.<turn|>\n<|turn>model\n")
    assert speakers[GEMMA].text(*ROUND).endswith("<tool_response|>")


def test_a_call_keeps_its_name_where_only_its_id_is_printed():
    source = (
        "{% for m in messages %}[{{ m.tool_call_id }}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.id }}{{ c.function.arguments }}{% endfor %}]{% endfor %}"
    )
    calls = (ToolCall("x", "read", "{}"), ToolCall("y", "now", "{}"))
    turn = Message("assistant", calls=calls)
    text = TemplateAdapter(Template(source)).render([turn, result("x", "!"), result("y", "?")])
    assert text == "[functions.read:0{}functions.now:1{}][functions.read:0!][functions.now:1?]"
