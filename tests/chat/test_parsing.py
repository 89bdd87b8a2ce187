"""What models really write. Each text is read whole, in pieces, and token by token under the
grammar, and all three must agree."""

import itertools
import json
import random
import sys

import pytest

from slotwise.chat.parsing.parser import Parser
from slotwise.core.events import CallArguments, CallEnd, CallStart
from slotwise.core.messages import Thinking, ToolChoice
from tests.support.chats import assistant, user
from tests.support.replies import (
    CODER,
    GLM,
    HERMES,
    LLAMA,
    MISTRAL,
    NEMOTRON,
    OFF,
    OSS,
    QWEN,
    READ_A,
    READ_B,
    A,
    B,
    Said,
    call,
    hermes,
    parse,
    split,
    tool,
)


@pytest.fixture
def emits(talker):
    def read(template, text, *messages, **fields):
        model, cuts = talker(template), random.Random(text)
        spec = model.plan(*messages, **fields)
        run = model.run(spec).write(text).end()
        assert parse(spec, [text]) == parse(spec, text) == run.said
        for _ in range(5):
            assert parse(spec, split(text, cuts.choices(range(len(text)), k=6))) == run.said
        assert run.reply.reason == ("tool_calls" if run.said.calls else "end")
        return run.said

    return read


@pytest.mark.parametrize(
    "template, text, expected",
    [
        (QWEN, f"I need the file.\n{A}", Said("I need the file.", "", (READ_A,))),
        (QWEN, f"Both.\n{A}\n{B}\n", Said("Both.", "", (READ_A, READ_B))),
        (QWEN, f"Not <tool_call> but\n{A}", Said("Not <tool_call> but", "", (READ_A,))),
        (QWEN, f"I could send\n{A}\nbut no.", Said(f"I could send\n{A}\nbut no.")),
        (QWEN, f"Maybe\n{A}\n</think>\n\nNo.", Said(f"Maybe\n{A}", "No.")),
        (
            QWEN,
            f"The format uses <tool_call> tags. I could send\n{A}\nbut need not.\n</think>\n\nNo.",
            Said(f"The format uses <tool_call> tags. I could send\n{A}\nbut need not.", "No."),
        ),
        (MISTRAL, "[THINK][TOOL_CALLS]read[ARGS]{,}", Said("[TOOL_CALLS]read[ARGS]{,}")),
        (MISTRAL, '[THINK]Go.[TOOL_CALLS]read[ARGS]{"path":"a.py"}', Said("Go.", "", (READ_A,))),
    ],
)
def test_a_call_in_a_thought_counts_only_if_the_turn_ends_on_it(emits, template, text, expected):
    assert emits(template, text) == expected


BARE_A, BARE_B = (f'{{"name": "read", "arguments": {{"path": "{n}.py"}}}}' for n in "ab")


@pytest.mark.parametrize("template", [HERMES, CODER, "google-gemma-2-2b-it"])
@pytest.mark.parametrize(
    "text, calls",
    [
        (BARE_A, (READ_A,)),
        ('\n{\n  "name":"read",\n  "parameters": {"path": "a.py"}\n}\n', (READ_A,)),
        (f"```json\n{BARE_A}\n```", (READ_A,)),
        (f"{BARE_A}\n{BARE_B}", (READ_A, READ_B)),
        (f"```\n[{BARE_A}, {BARE_B}]\n```\n", (READ_A, READ_B)),
    ],
)
def test_a_reply_that_is_only_calls_without_markup_is_calls(emits, template, text, calls):
    assert emits(template, text) == Said("", "", calls)


def test_calls_without_markup_must_fit_a_strict_tool_and_be_allowed(emits, talker):
    strict = (tool({"path": {"enum": ["a.py"]}}, strict=True, required=["path"]),)
    fit, unfit = (text.replace("read", "f") for text in (BARE_A, BARE_B))
    assert emits(HERMES, fit, tools=strict).calls == (("f", {"path": "a.py"}),)
    assert talker(HERMES).start(tools=strict).write(unfit).end().said == Said("", unfit)
    assert emits(HERMES, BARE_A, tool_choice=ToolChoice("none")) == Said("", BARE_A)


def test_a_call_may_lack_its_wrapper(emits):
    text = "Checking.\n\n" + A.removeprefix("<tool_call>\n")
    assert emits(CODER, text) == Said("", "Checking.", (READ_A,))


@pytest.mark.parametrize(
    "template, text",
    [
        (CODER, "Write <function=read> to call it."),
        (CODER, "<function=unheard>\n</function>"),
        (CODER, "Start with `<tool_call>` and go on. 1 < 2 <tool"),
        (CODER, "  Indented, and ends in space. \n"),
        (LLAMA, '{"name": "Ann", "age": 7}'),
        (HERMES, BARE_A + " is how to call it."),
        (HERMES, "Send " + BARE_A),
        (HERMES, BARE_A.replace("read", "unheard")),
        (HERMES, BARE_A.replace('"a.py"', "a.py")),
        (HERMES, f"```json\n[{BARE_A}"),
        (HERMES, "```python\nx = [1]\n```"),
        (LLAMA, '; a comment\nx = 1; {"name": "read", "parameters": {"path": "a"}};'),
        (LLAMA, 'Such as {"name": "read", "parameters": {"path": "a"}}.'),
    ],
)
def test_text_that_only_looks_like_a_call_is_kept_exactly(emits, template, text):
    assert emits(template, text) == Said("", text)


def test_text_around_calls_is_kept_apart(emits):
    assert emits(CODER, f"First.\n\n{A}\n\nThen.") == Said("", "First.\n\nThen.", (READ_A,))


@pytest.mark.parametrize("template", [QWEN, CODER, NEMOTRON])
@pytest.mark.parametrize(
    "schema, values",
    [
        ({"$ref": "#/$defs/Box"}, {'{"w":2}': {"w": 2}, "{'w': True}": {"w": True}}),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, {"7": 7, "None": None, "null": None}),
        ({"type": "boolean"}, {"True": True, "false": False}),
        ({"type": "string"}, {text: text for text in ("00750", "null", '{"a":1}', '"a"', "")}),
        ({"type": "integer"}, {"soon": "soon", "NaN": "NaN", "007": "007"}),
        ({"type": ["string", "null"]}, {"7": "7", "None": None}),
        ({"enum": ["1", "2"]}, {"1": "1"}),
        ({}, {"7": 7, "[1, None]": [1, None], "seven": "seven"}),
    ],
)
def test_values_take_their_types_from_the_schema(emits, template, schema, values):
    tools = (tool({"v": schema}, **{"$defs": {"Box": {"type": "object"}}}),)
    for raw, value in values.items():
        [(_, arguments)] = emits(template, call("f", v=raw), tools=tools, thinking=OFF).calls
        assert json.dumps(arguments) == json.dumps({"v": value})


@pytest.mark.parametrize(
    "text",
    [
        *("  pass\n", "\n\nx\n\n", "\t", "a\r\nb", 'back\\slash "quote" \x01'),
        'end = "</parameter>" # or </tool_call>',
        "<a></parameter></a>\n</parameter>\nmore",
        "<parameters>\n  <parameter>x\n  </parameter>\n  <parameter>y</parameter>\n</parameters>",
    ],
)
def test_a_string_is_kept_exactly(emits, text):
    expected = (("write", {"text": text}),)
    assert emits(CODER, call("write", text=text)).calls == expected
    glm = f"<tool_call>write<arg_key>text</arg_key><arg_value>{text}</arg_value></tool_call>"
    assert emits(GLM, glm, thinking=OFF).calls == expected


def test_a_closer_before_a_tag_is_text_unless_it_is_laid_out_as_taught(emits):
    text = "<a><parameter>x</parameter></a>"
    invoke = f'<invoke name="write">\n<parameter name="text">{text}</parameter>\n</invoke>'
    said = emits("MiniMax-M2", f"</think><minimax:tool_call>\n{invoke}\n</minimax:tool_call>")
    assert said.calls == (("write", {"text": text}),)


def test_a_closer_needs_no_newline(emits):
    text = A.replace("a.py\n", "a.py") + "\n" + B
    assert emits(QWEN, text, thinking=OFF).calls == (READ_A, READ_B)


@pytest.mark.parametrize(
    "template, text",
    [
        (QWEN, call(limit=5, path="a.py")),
        (HERMES, '<tool_call>{"name":"read","arguments":{"limit":5,"path":"a.py"}}</tool_call>'),
        (
            HERMES,
            '<tool_call>\n{\n  "name": "read",\n  "arguments": {\n    "limit": 5,\n'
            '    "path": "a\\u002epy"\n  }\n}\n</tool_call>',
        ),
    ],
)
def test_parameters_come_in_any_order_and_layout(emits, template, text):
    assert emits(template, text, thinking=OFF).calls == (("read", {"limit": 5, "path": "a.py"}),)


@pytest.mark.parametrize(
    "written, text",
    [(r"\ud83e\udd99", "\U0001f999"), (r"\ud83e!", "\ufffd!"), (r"\udd99\ud83e", "\ufffd\ufffd")],
)
def test_half_a_character_in_an_escape_does_not_spoil_a_call(talker, written, text):
    said = parse(talker(HERMES).plan(), hermes("write", f'{{"text": "{written}"}}'))
    assert said.calls == (("write", {"text": text}),)


def test_arguments_that_only_python_reads_make_no_whole_call(talker):
    said = parse(talker(HERMES).plan(), hermes("read", '{"limit": NaN}'))
    assert said.calls == (("read", '{"limit": NaN}'),)


def test_arguments_stream_as_they_grow(talker):
    run = talker(CODER).start().write("<tool_call>\n<function=write>\n<parameter=text>\ndef f(")
    assert run.said.calls == (("write", '{"text":"def f('),)
    run.write(f"\n</parameter>\n</function>\n</tool_call>\n{A}")
    kinds = [key for key, _ in itertools.groupby((type(e), e.index) for e in run.events)]
    assert kinds == [(kind, n) for n in (0, 1) for kind in (CallStart, CallArguments, CallEnd)]


@pytest.mark.parametrize(
    "template, text",
    [
        (CODER, call("write", text="def main(")),
        (HERMES, '<tool_call>\n{"name": "write", "arguments": {"text": "def main("}}'),
        (OSS, '<|channel|>commentary to=functions.write json<|message|>{"text":"def main("}'),
    ],
)
def test_a_call_that_is_cut_off_anywhere_is_neither_closed_nor_shown(talker, template, text):
    model = talker(template)
    spec, tokens = model.plan(), model.vocabulary.tokenize(text[: text.index("(") + 1])
    for length in range(len(tokens) + 1):
        said = model.run(spec).accept(*tokens[:length]).cut().said
        assert said.text == ""
        assert all(isinstance(arguments, str) for _, arguments in said.calls)
    assert said.calls[0][1].endswith('"def main(')


def test_a_turn_that_ends_inside_a_value_is_cut_off_too(talker):
    run = talker(CODER).start().write("<tool_call>\n<function=write>\n<parameter=text>\nx").end()
    assert (run.said.calls, run.reply.reason) == ((("write", '{"text":"x'),), "length")


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>analysis to=functions.read code",
        " to=functions.read<|channel|>commentary json",
        "<|channel|>commentary to=functions.read <|constrain|>json",
        "<|channel|>commentary to=functions.read",
        "<|channel|>commentary to=read <|constrain|>json",
        "<|channel|>commentary json to=functions.read",
        "<|channel|>commentary <|constrain|>json to=functions.read",
        "<|channel|>analysis code to=read",
    ],
)
def test_harmony_calls_come_under_several_headers(emits, header):
    assert emits(OSS, header + '<|message|>{"path":"a.py"}').calls == (READ_A,)


def test_a_message_to_a_tool_that_is_not_on_offer_is_kept_as_its_channel_says(emits):
    header = "<|channel|>{} to=browser.search code<|message|>"
    assert emits(OSS, header.format("analysis") + "{}") == Said("{}")
    assert emits(OSS, header.format("commentary") + "{}") == Said("", "{}")


@pytest.mark.parametrize("joint", ["; ", ";", ";\n", "\n"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_llama_s_calls_may_be_joined(emits, joint, choice):
    text = joint.join(json.dumps({"name": n, "parameters": a}) for n, a in (READ_A, READ_B))
    assert emits(LLAMA, text, tool_choice=ToolChoice(choice)) == Said(calls=(READ_A, READ_B))


def test_a_garbled_channel_is_skipped(emits):
    text = "<|channel|>hmm<|end|><|start|>assistant<|channel|>final<|message|>Done."
    assert emits(OSS, text) == Said("", "Done.")


@pytest.mark.parametrize("template", [QWEN, GLM, NEMOTRON])
def test_the_prompt_says_whether_a_thought_is_open(emits, template):
    assert emits(template, "Three and four.\n</think>\n\n7") == Said("Three and four.", "7")
    assert emits(template, "7", thinking=OFF) == Said("", "7")
    assert emits(template, " 7", user(), assistant("In short,")) == Said("", " 7")
    assert emits(template, " more</think>7", user(), assistant("", "Hm,")) == Said(" more", "7")
    assert emits(template, "7", user(), assistant("<think>Hm.</think>")) == Said("", "7")


@pytest.mark.parametrize("format, reasoning", [("none", ""), ("deepseek-legacy", "Sum.")])
def test_a_thought_can_stay_in_the_text(talker, format, reasoning):
    run = talker(QWEN).start(thinking=Thinking(format=format), stop=("Sum",))
    said = run.write("Sum.\n</think>\n\n7").end().said
    assert said == Said(reasoning, "<think>\nSum.\n</think>\n\n7")


def test_quoted_think_tags_are_text(emits, talker):
    answer = "Wrap it in <think> and </think> tags."
    assert emits(QWEN, f"Easy.\n</think>\n\n{answer}") == Said("Easy.", answer)
    run = talker(QWEN).start().spell("It ends at </think>.").write("</think>7").end()
    assert run.said == Said("It ends at </think>.", "7")


def test_stop_strings_apply_to_the_answer_alone(talker):
    run = talker(QWEN).start(stop=("END",)).write("Finish with END.\n</think>\n\nYes END more")
    assert run.said == Said("Finish with END.", "Yes ")
    assert (run.reply.reason, run.reply.stop) == ("stop", "END")
    run = talker(CODER).start(stop=("END", "a.py")).write(f"The EN\n{A}").end()
    assert (run.said, run.reply.stop) == (Said("", "The EN", (READ_A,)), None)


@pytest.mark.parametrize(
    "data, ending, text",
    [
        (b"\xf0\x9f\xa6\x99", "end", "\U0001f999"),
        (b"A\xffB", "end", "A\ufffdB"),
        (b"A\xf0\x9f", "cut", "A"),
        (b"A\xf0\x9f", "end", "A\ufffd"),
    ],
)
def test_characters_are_put_together_from_bytes(talker, data, ending, text):
    run = talker(CODER).start().accept(*data)
    assert getattr(run, ending)().said.text == text


def test_control_tokens_print_nothing(talker):
    assert talker(CODER).start().write("a<|im_start|>b").end().said.text == "ab"


def work(spec, text):
    """Calls made, plus the characters that each piece finds still waiting."""
    parser, count = Parser(spec), 0

    def counting(*_):
        nonlocal count
        count += 1

    sys.setprofile(counting)
    try:
        for at in range(0, len(text), 4):
            parser.feed(text[at : at + 4])
            count += len(parser.undecided)
        parser.finish()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    "template, layout, filler",
    [
        (CODER, call("write", text="*"), 'a = "</parameter>" <\n'),
        (CODER, call(limit="[*]"), "1, "),
        (QWEN, "Hm.\n" + call("write", text="*"), "text "),
        (QWEN, "*", "<tool_call> x "),
        (CODER, "*", "  \n"),
        (HERMES, '<tool_call>{"name": "write", "arguments": {"text": "*"}}', '\\"a\\n'),
    ],
)
def test_the_work_is_linear(talker, template, layout, filler):
    spec = talker(template).plan()
    small, large = (
        work(spec, layout.replace("*", filler * (n // len(filler)))) for n in (1000, 10_000)
    )
    assert large < 11 * small
