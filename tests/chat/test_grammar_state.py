"""What a reply may write, and what it is made to write."""

import json

import jsonschema
import numpy as np
import pytest
from msgspec.structs import replace

from slotwise.backend.vocabulary import Vocabulary
from slotwise.core.errors import RequestError
from slotwise.core.messages import Constraint, Thinking, Tool, ToolChoice
from tests.support.chats import READ, Speaker, assistant, user
from tests.support.replies import (
    CODER,
    GLM,
    HERMES,
    OFF,
    OSS,
    QWEN,
    READ_A,
    A,
    Refused,
    Said,
    Talker,
    call,
    hermes,
    taken,
    tool,
)

QWEN_3 = "Qwen-Qwen3-0.6B"
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"


def wanting(run, token):
    logits = np.zeros(run.vocabulary.size, np.float32)
    logits[token] = 1
    return run.step(logits)


@pytest.mark.parametrize(
    "template, text, ending",
    [
        (CODER, call("re move"), "<function=re"),
        (CODER, call(file="a"), "<parameter="),
        (CODER, call(limit=5), "</parameter>\n<"),
        (CODER, call(), "<function=read>\n<"),
        (CODER, call("write", text="a", more="b"), "a\n</parameter>\n<"),
        (CODER, A.replace("</function>", "<parameter=path>"), "\n<parameter="),
        (CODER, A.removesuffix("</tool_call>"), "</function>\n"),
        (HERMES, hermes("re move", "{}"), '"name": "re'),
        (HERMES, hermes("read", '{"file": "a"}'), '"arguments": {"'),
        (HERMES, hermes("read", '{"limit": 5}'), '"limit": 5'),
        (HERMES, hermes("read", '{"path": "a\nb"}'), '"path": "a'),
        (HERMES, hermes("read", '{"path": "\\ud800x"}'), "\\ud800"),
        (HERMES, "<tool_call>" + "\n" * 9, "<tool_call>\n\n\n"),
        (OSS, "<|channel|>commentary to=functions.re/move", "functions.re"),
    ],
)
def test_once_a_call_opens_it_must_be_right(talker, template, text, ending):
    assert taken(talker(template).start(), text).endswith(ending)


def test_a_marker_may_be_spelled_out(talker):
    assert talker(CODER).start().spell(A).end().said.calls == (READ_A,)
    with pytest.raises(Refused):
        talker(CODER).start().spell(call(file="a"))


def test_the_frame_of_a_call_is_forced(talker):
    run = talker(CODER).start(tool_choice=ToolChoice(restricted=True))
    assert run.write("<tool_call>\n<function=w").obey().written.endswith("<function=write>")


MISSING = {
    CODER: call("read_more", path="a"),
    HERMES: hermes("read_more", '{"path": "a"}'),
    GLM: "<tool_call>read_more<arg_key>path</arg_key><arg_value>a</arg_value></tool_call>",
    OSS: '<|channel|>commentary to=functions.read_more<|message|>{"path": "a"}',
}


@pytest.mark.parametrize("template", MISSING)
def test_a_call_to_a_missing_tool_is_not_bent_into_another(talker, template):
    run = talker(template).start(thinking=OFF).write(MISSING[template]).end()
    assert (run.said.calls, run.reply.reason) == ((("read_more", {"path": "a"}),), "tool_calls")


@pytest.mark.parametrize("template", MISSING)
@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": ToolChoice("required")},
        {"tool_choice": ToolChoice(restricted=True)},
        {"tools": (replace(READ, strict=True),)},
    ],
)
def test_a_client_may_insist_on_its_own_tools(talker, template, fields):
    run = talker(template).start(thinking=OFF, **fields)
    assert taken(run, MISSING[template]).endswith("read")


@pytest.mark.parametrize("thinking", [Thinking(budget=32), OFF])
@pytest.mark.parametrize("choice", [ToolChoice("required", "now"), ToolChoice("required")])
def test_a_required_call_follows_the_thought(talker, thinking, choice):
    thought = "" if thinking is OFF else "Say hello.\n</think>\n\n"
    start = lambda: talker(QWEN).start(tool_choice=choice, thinking=thinking).write(thought)  # noqa: E731
    assert taken(start(), "Hello") == thought
    assert taken(start(), "") == thought
    assert start().write(call("now")).end().said.calls == (("now", {}),)
    if choice.name:
        assert taken(start(), A).endswith("<function=")


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"tool_choice": ToolChoice("required", "nope")}, "no tool is called 'nope'"),
        ({"tool_choice": ToolChoice("required"), "tools": ()}, "no tool is given"),
    ],
)
def test_a_choice_of_no_tool_is_refused(talker, fields, message):
    with pytest.raises(RequestError, match=message):
        talker(QWEN).plan(**fields)


def test_without_parallel_calls_the_first_ends_the_reply(talker):
    run = talker(CODER).start(tool_choice=ToolChoice(parallel=False)).write("Well.\n" + A)
    assert taken(run, "\n" + A).endswith("</tool_call>\n")
    assert run.end().said == Said("", "Well.", (READ_A,))


def test_prose_after_a_required_call_ends_the_reply(talker):
    run = talker(CODER).start(tool_choice=ToolChoice("required")).write(A + "\n")
    assert (wanting(run, ord("T")).reply.reason, run.said.calls) == ("tool_calls", (READ_A,))


def test_no_call_opens_when_the_choice_is_none(talker):
    none = ToolChoice("none")
    assert taken(talker(CODER).start(tool_choice=none), "Well.\n" + A) == "Well.\n"
    header = "<|channel|>commentary to=functions.read"
    assert taken(talker(OSS).start(tool_choice=none), header) == "<|channel|>"


def test_a_model_that_ends_in_its_thought_is_made_to_answer(talker):
    run = talker(QWEN).start(constraint=Constraint(NUMBER), tools=()).write("It is 42.")
    wanting(run, run.vocabulary.eos)
    assert run.write(" 42}").obey().said == Said("It is 42.", '{"n": 42}')


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": (replace(READ, strict=True),)},
        {"tool_choice": ToolChoice("required")},
        {"constraint": Constraint(NUMBER)},
    ],
)
def test_calls_that_end_an_open_thought_count_if_they_fit_the_grammar(talker, fields):
    model = talker(QWEN)
    spec = model.plan(**fields)
    run = model.run(spec).write(f"Twice.\n{A}\n{A}\n").end()
    assert (run.said, run.reply.reason) == (Said("Twice.", "", (READ_A,) * 2), "tool_calls")
    for unfit in (f"{A}\n{call(limit=5)}", A.partition("</parameter>")[0], f"{A}\nOr not."):
        assert taken(model.run(spec), unfit) == unfit


def test_the_budget_closes_a_thought_between_characters(talker):
    model = talker(QWEN, reasoning_budget_message=" Time.")
    history = (user(), assistant("<think>x</think>Hi."), user())
    run = model.start(*history, thinking=Thinking(budget=4)).write("abc🦙")
    assert taken(run, "more") == "abc🦙"
    assert run.obey().write("\n\n391").end().said == Said("abc🦙 Time.", "391")
    assert run.reply.reasoning_tokens == 7


def test_a_cut_thought_comes_back_as_the_tokens_that_were_generated(speakers, llama_source):
    vocabulary = Vocabulary.load(llama_source / "models" / "ggml-vocab-qwen2.gguf")
    model = Talker(Speaker(vocabulary, speakers[QWEN].chat.template_source))
    for last in (" so", '"', ".", " ", "\n"):  # all but the first merge with a newline
        run = model.start(thinking=Thinking(budget=2)).write("Well")
        run.step(np.eye(1, vocabulary.size, *vocabulary.tokenize(last), np.float32)[0])
        assert run.reply.reasoning_tokens == 2
        assert run.written == "Well" + last.rstrip() + "\n</think>\n\n"
        assert run.tokens == vocabulary.tokenize(run.written)
    closed = "Well\n</think>"  # by the model, with its last token
    run = model.start(thinking=Thinking(budget=len(vocabulary.tokenize(closed))))
    assert run.write(closed).obey().written == closed
    lead = vocabulary.pieces().index(b"\xef")
    assert model.start(thinking=Thinking(budget=1)).accept(lead).obey().tokens == [lead]


def test_the_request_overrides_a_budget_of_nothing(talker):
    model = talker(QWEN, reasoning_budget=0)
    assert model.start().write("221").end().said == Said("", "221")
    run = model.start(thinking=Thinking(budget=16)).write("x" * 16).obey().write("221").end()
    assert (run.said, run.reply.reasoning_tokens) == (Said("x" * 16, "221"), 16)


def test_a_template_that_always_thinks_is_closed_at_once(talker):
    run = talker("MiniMax-M2").start(thinking=OFF).obey()
    assert (run.written, run.write("\n7").end().said) == ("\n</think>\n\n", Said("", "7"))
    assert run.reply.reasoning_tokens == 0


def test_a_second_thought_shares_the_budget_and_a_third_cannot_open(talker):
    run = talker(QWEN).start(thinking=Thinking(budget=3)).write("abc").obey()
    run.write("<think>").obey()
    assert taken(run, "<think>") == "abc\n</think>\n\n<think>\n</think>\n\n"
    assert run.write("7 <think>").end().said == Said("abc", "7 <think>")


def test_a_budget_in_a_channel_format_leads_to_the_final_channel(talker):
    run = talker(OSS).start(thinking=Thinking(budget=2)).write(ANALYSIS + "ab").obey()
    run.write("<|start|>assistant" + ANALYSIS).obey()
    assert run.written.endswith(FINAL)
    assert run.write("7").end().said == Said("ab", "7")


@pytest.mark.parametrize("constraint", [Constraint(NUMBER), Constraint(gbnf='root ::= "{" .* "}"')])
@pytest.mark.parametrize(
    "template, thinking, lead",
    [
        (QWEN, Thinking(), "Free {prose.\n</think>\n\n"),
        (QWEN, OFF, ""),
        (QWEN_3, Thinking(), "<think>\nFree {prose.\n</think>\n\n"),
        (QWEN_3, Thinking(), ""),
        (OSS, Thinking(), f"{ANALYSIS}Free {{prose.<|end|><|start|>assistant{FINAL}"),
    ],
)
def test_a_constraint_holds_the_answer_and_not_the_thought(
    talker, template, thinking, lead, constraint
):
    model = talker(template)
    spec = model.plan(constraint=constraint, thinking=thinking, tools=())
    assert taken(model.run(spec), lead + "42") == lead
    said = model.run(spec).write(lead + '{"n": 42}').end().said
    assert said == Said("Free {prose." if lead else "", '{"n": 42}')


def test_with_tools_and_a_schema_either_may_come(talker):
    start = lambda: talker(CODER).start(constraint=Constraint({"type": "string"}))  # noqa: E731
    assert start().write(A).end().said == Said("", "", (READ_A,))
    assert start().write('"<tool_call>"').end().said == Said("", '"<tool_call>"')
    assert taken(start(), "Hello") == ""


@pytest.mark.parametrize(
    "constraint", [Constraint(NUMBER), Constraint(gbnf='root ::= "{" [^}]* "}"')]
)
def test_a_constraint_counts_the_prefill(talker, constraint):
    model, fields = talker(QWEN), {"constraint": constraint, "tools": ()}
    assert model.start(user(), assistant('{"n":'), **fields).write(" 4}").end().said.text == " 4}"
    with pytest.raises(RequestError, match="no answer that starts with the last message"):
        model.plan(user(), assistant("Sure:"), **fields)


@pytest.mark.parametrize(
    "gbnf, cause",
    [
        ('root ::= "a', "unexpected end of input"),
        ("root ::= gone", "Undefined rule identifier 'gone'"),
        ('start ::= "a"', "root"),
        ('root ::= root "a" | "b"', "left recursion"),
        ('root ::= "a"\0', "NUL"),
        ("root ::= " + "(" * 50_000, "depth"),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("thinking", [Thinking(), OFF])
def test_bad_gbnf_is_refused_with_its_cause(talker, capfd, gbnf, cause, thinking):
    with pytest.raises(RequestError, match=cause) as refusal:
        talker(QWEN).plan(constraint=Constraint(gbnf=gbnf), thinking=thinking)
    assert (refusal.value.param, capfd.readouterr().err) == ("grammar", "")


def test_gbnf_keeps_its_language(talker):
    constraint = Constraint(gbnf='root ::= [a-z]+ "ing."')
    run = talker(CODER).start(constraint=constraint, tools=()).write("running.")
    assert (wanting(run, ord("x")).reply.reason, run.said.text) == ("end", "running.")


PATCH = """
start: "*** Begin Patch" LF hunk+ "*** End Patch" LF?
hunk: "*** Add File: " /(.+)/ LF ("+" /(.*)/ LF)+
%import common.LF
"""
GOOD = '*** Begin Patch\n*** Add File: a.py\n+say("é\\\\n") </b>\n*** End Patch'
WAYS = {
    CODER: lambda text: call("patch", input=text),
    GLM: lambda text: (
        f"<tool_call>patch<arg_key>input</arg_key><arg_value>{text}</arg_value></tool_call>"
    ),
    HERMES: lambda text: hermes("patch", json.dumps({"input": text}, ensure_ascii=False)),
}


@pytest.mark.parametrize("template", WAYS)
def test_a_custom_tools_input_follows_its_grammar(talker, template):
    schema = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    model, write = talker(template), WAYS[template]
    spec = model.plan(tools=(Tool("patch", "", schema, input_grammar=PATCH),), thinking=OFF)
    for good in (GOOD, GOOD + "\n"):
        assert model.run(spec).write(write(good)).end().said.calls == (("patch", {"input": good}),)
    assert taken(model.run(spec), write(GOOD.replace("Add", "Move"))).endswith("*** ")
    run = model.run(spec)
    assert taken(run, write(GOOD.removesuffix(" Patch"))).endswith("End")
    assert wanting(run, ord("x")).written.endswith("End ")
    run = model.run(spec).write(write(GOOD).partition("End Patch")[0] + "End Patch").babble(0)
    assert run.said.calls[0][1]["input"] in (GOOD, GOOD + "\n")


@pytest.mark.parametrize(
    "grammar, cause",
    [
        ("start: gone", "gone"),
        ("start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(5000)), "1000 rules"),
    ],
    ids=["unknown", "deep"],
)
def test_a_custom_tools_bad_grammar_is_refused(talker, grammar, cause):
    with pytest.raises(RequestError, match=rf"tools\.patch: its grammar cannot be used: .*{cause}"):
        talker(CODER).plan(tools=(Tool("patch", input_grammar=grammar),))


STRICT = {
    "day": {"type": "string", "format": "date"},
    "code": {"type": "string", "pattern": "^[A-Z]{2}[0-9]$"},
    "note": {"anyOf": [{"enum": ["a b", "7"]}, {"type": "null"}]},
    "either": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 5}]},
    "pair": {"type": "array", "items": {"$ref": "#/$defs/Node"}, "minItems": 2, "maxItems": 2},
    "tree": {"$ref": "#/$defs/Node"},
}
NODE = {
    "type": "object",
    "properties": {"leaf": {"const": 1}, "next": {"$ref": "#/$defs/Node"}},
    "required": ["leaf"],
}


@pytest.mark.parametrize("template", [CODER, HERMES, "LFM2.5-8B-A1B", "google-gemma-4-31B-it"])
def test_strict_enforces_the_whole_schema(talker, template):
    strict = tool(STRICT, strict=True, required=list(STRICT), **{"$defs": {"Node": NODE}})
    model = talker(template)
    spec = model.plan(tools=(strict,), tool_choice=ToolChoice("required", "f"), thinking=OFF)
    for seed in range(8):
        [(_, arguments)] = model.run(spec).babble(seed).said.calls
        jsonschema.validate(
            arguments, strict.parameters, format_checker=jsonschema.FormatChecker(["date"])
        )
