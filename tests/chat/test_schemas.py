"""No schema fails a tool that is not strict. One that must be enforced is, or is refused."""

import contextlib
import functools
import json
import signal

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.backend.vocabulary import Vocabulary
from slotwise.chat.families.formats import FORMATS
from slotwise.chat.grammars import faults
from slotwise.chat.grammars.calls import call_grammar
from slotwise.chat.planner import plan_completion
from slotwise.core import sandbox
from slotwise.core.errors import RequestError
from slotwise.core.messages import Constraint, Thinking, Tool, ToolChoice
from slotwise.decoding.reply import ReplyDecoderFactory
from slotwise.protocols import limits
from tests.support.chats import Speaker
from tests.support.replies import (
    CODER,
    HERMES,
    OSS,
    Refused,
    Run,
    Talker,
    call,
    hermes,
    taken,
    tool,
)

TEXT = {"type": "string"}
ODD = {
    "a": True,
    "b": {"anyOf": [{"not": {}}, TEXT]},
    "c": {"description": "anything"},
    "d": {"$ref": "#/$defs/Gone"},
}
PATTERNS = {
    name: TEXT | {"pattern": pattern}
    for name, pattern in {"a": "[a-z]", "b": r"^v\d+$", "c": "^(?!_).+$"}.items()
}
PAIR = {"properties": {"x": TEXT, "y": TEXT}}
MANY = {f"p{n}": TEXT for n in range(120)}
STEPS = {"a": {"type": "integer", "multipleOf": 86_400_000}}


def bounded(length):
    return {"q": {"type": "array", "maxItems": 50, "items": TEXT | {"maxLength": length}}}


def chain(length):
    links = {str(n): {"properties": {"a": {"$ref": f"#/$defs/{n + 1}"}}} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): TEXT}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else TEXT


@pytest.mark.parametrize(
    "properties, arguments",
    [
        (PATTERNS, {"c": "_x", "a": "1a1", "b": "v12"}),
        *((bounded(length), {"q": ["a", "b"]}) for length in (1999, 2000, 50_000)),
        (MANY, {"p119": "a", "p7": "b", "p70": "c"}),
        (ODD, {"d": [1], "c": {"x": None}, "b": "a", "a": 2}),
        ({"a": {"type": "integer", "minimum": 3, "maximum": 1}}, {"a": 2}),
        ({"a": {"$ref": "#/properties/a"}, "b": {"$ref": "#"}}, {"a": 1, "b": {"b": {}}}),
        (
            {"a": {"type": "dict"}, "b": 7, "c": {"type": ["array"], "items": 1}},
            {"c": [1], "a": {}},
        ),
        ({"a": {"type": "array", "uniqueItems": True, "items": TEXT}}, {"a": ["x", "y"]}),
        ({"a/b [é]": TEXT, "$ref": TEXT}, {"$ref": "x", "a/b [é]": "y"}),
        (STEPS, {"a": 7}),
        ({"a": nested(60)}, {"a": [[[]]]}),
        ({"a": PAIR}, {"a": {"y": "1", "x": "2"}}),
        ({"a": {"allOf": [PAIR]}}, {"a": {"y": "1", "x": "2"}}),
        ({"a": {"type": "array", "items": PAIR, "minItems": 1}}, {"a": [{"y": "1", "x": "2"}]}),
        ({"a": {"type": "object", "properties": {}}}, {"a": {"any": [1]}}),
    ],
)
def test_odd_and_large_tools_can_be_called(talker, properties, arguments):
    tagged = {key: v if isinstance(v, str) else json.dumps(v) for key, v in arguments.items()}
    texts = {
        CODER: call("f", **tagged),
        HERMES: hermes("f", json.dumps(arguments, ensure_ascii=False)),
    }
    for template, text in texts.items():
        run = talker(template).start(tools=(tool(properties),), tool_choice=ToolChoice("required"))
        assert run.write(text).end().said.calls == (("f", arguments),)


def test_only_what_cannot_be_compiled_is_relaxed(talker):
    run = talker(HERMES).start(tools=(tool(PATTERNS),))
    assert taken(run, hermes("f", '{"c": "_", "b": "vx"}')).endswith('"b": "v')


@pytest.mark.parametrize(
    "least, most", [(0, 1), (1, 1), (2, 2), (0, 2), (2, 3), (0, 0), (1, 10**16)]
)
def test_a_list_keeps_to_its_length(talker, least, most):
    model = talker(HERMES)
    spec = model.plan(tools=(tool({"a": {"type": "array", "minItems": least, "maxItems": most}}),))
    lengths = []
    for length in range(5):
        with contextlib.suppress(Refused):
            model.run(spec).write(hermes("f", json.dumps({"a": [7] * length}))).end()
            lengths.append(length)
    assert lengths == [length for length in range(5) if least <= length <= most]


def test_a_catalogue_of_hundreds_is_enforced(talker):
    tools = tuple(Tool(f"tool_{n}", "", tool({f"key{n}": TEXT}).parameters) for n in range(400))
    run = talker(HERMES).start(tools=tools)
    assert taken(run, hermes("tool_399", '{"key398": "a"}')).endswith('"key39')


KEYWORDS = st.sampled_from(
    [
        *("type", "properties", "required", "items", "enum", "const", "anyOf", "oneOf", "allOf"),
        *("not", "$ref", "$defs", "pattern", "format", "additionalProperties", "patternProperties"),
        *("minimum", "maxItems", "minLength", "nullable", "a"),
    ]
)
LEAVES = st.sampled_from(
    [None, True, False, -1, 2, 1e300, "", "a", "(", "#", "#/$defs/a", "object", "string", "array"]
)
ANYTHING = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner, max_size=4)
)


@settings(max_examples=80, derandomize=True, database=None, deadline=None)
@given(st.dictionaries(KEYWORDS, ANYTHING, max_size=4), st.booleans())
def test_any_json_will_do_for_a_tool_and_elsewhere_is_enforced_or_refused(schema, wrapped):
    schema = tool({"a": schema}).parameters if wrapped else schema
    for name in ("qwen-xml", "hermes"):
        write = functools.partial(call_grammar, FORMATS[name], several=True, whole=False)
        assert "f" in write([Tool("f", "", schema)]).types
        with contextlib.suppress(RequestError):
            write([Tool("f", "", schema, strict=True)])
    with contextlib.suppress(RequestError):
        plan_completion(Constraint(schema), ())


@pytest.mark.parametrize(
    "schema, place",
    [
        ({"properties": ODD}, "at properties.d: Pointer '/$defs/Gone' does not exist"),
        ({"properties": PATTERNS}, "at properties.c: regex parse error"),
        ({"items": {"anyOf": [TEXT, {"uniqueItems": True}]}}, "at items.anyOf[1]: Unimplemented"),
        (
            {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"not": TEXT}}},
            'at $defs.A: Unimplemented keys: ["not"]',
        ),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "as a whole: oneOf"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "as a whole: Unsatisfiable"),
        ({"properties": STEPS}, "at properties.a: multipleOf's digits make a number over"),
        ({"items": {"multipleOf": 99999.83}}, "at items: multipleOf"),
        ({"patternProperties": {f"p{n}": TEXT for n in range(601)}}, "as a whole: patternProp"),
        ({"$ref": "#"}, "as a whole"),
        (chain(3000), "as a whole: it is nested too deeply"),
        ({"not": TEXT, "x-guidance": {"lenient": True}}, "as a whole: Unimplemented"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_place(talker, schema, place):
    with pytest.raises(RequestError) as refusal:
        plan_completion(Constraint(schema, param="json_schema"), ())
    assert f"json_schema: the schema cannot be enforced {place}" in refusal.value.message
    with pytest.raises(RequestError) as refusal:
        talker(CODER).plan(tools=(Tool("f", "", schema, strict=True),))
    assert f"tools.f.parameters: the schema cannot be enforced {place}" in refusal.value.message


@pytest.mark.parametrize("step", [86_400, 2**17, 10**7])
def test_a_short_or_round_step_is_enforced(talker, step):
    spec = plan_completion(Constraint({"type": "integer", "multipleOf": step}), ())
    assert talker(CODER).run(spec).write(str(3 * step)).end().said.text == str(3 * step)


def test_the_search_for_the_place_gives_up_in_time(monkeypatch):
    monkeypatch.setattr(faults, "PATIENCE", 0)
    with pytest.raises(RequestError, match="as a whole: regex parse error"):
        plan_completion(Constraint({"properties": PATTERNS}), ())


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"type": "object", "required": ["a"], "properties": {"b": TEXT}},
        {"allOf": [{"properties": {k: TEXT}, "required": [k], "type": "object"} for k in "ab"]},
        {"type": "object", "propertyNames": TEXT, "additionalProperties": {"type": "boolean"}},
        {"type": "array", "uniqueItems": False, "items": TEXT | {"format": "path"}, "minItems": 1},
        {"enum": ["<|im_end|>", "<|im_start|>"]},
    ],
)
def test_whatever_a_response_grammar_allows_is_valid(talker, schema):
    model = talker(CODER)
    for seed in range(5):
        run = model.run(plan_completion(Constraint(schema), ())).babble(seed)
        jsonschema.validate(json.loads(run.said.text), schema)
        assert not any(map(model.vocabulary.is_control, run.tokens[:-1]))


@pytest.mark.parametrize(
    "part, value",
    [
        ({"type": "array", "uniqueItems": True, "items": TEXT}, ["x"]),
        ({"type": "object", "propertyNames": {"enum": ["k"]}}, {"k": 1}),
        ({"anyOf": [{"type": "number"}, TEXT | {"pattern": "^(?!^[-+.]*$)[0-9.]*$"}]}, "1.5"),
    ],
)
def test_a_response_schema_that_is_not_strict_is_relaxed_only_where_it_must_be(talker, part, value):
    model, schema = talker(CODER), {"properties": {"a": part, "n": {"type": "integer"}}}
    with pytest.raises(RequestError, match=r"at properties\.a"):
        plan_completion(Constraint(schema), ())
    spec = plan_completion(Constraint(schema, strict=False), ())
    text = json.dumps({"a": value, "n": 7})
    assert model.run(spec).write(text).end().said.text == text
    assert taken(model.run(spec), text.replace("7", "true")).endswith('"n": ')


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_keys_are_forced_as_the_tokenizer_would_write_them(llama_source, name):
    vocabulary = Vocabulary.load(llama_source / "models" / f"ggml-vocab-{name}.gguf")
    value = {"customer_full_name": "Maria", "has_accepted_marketing_emails": True, "née": 3}
    types = dict(zip(value, ("string", "boolean", "integer"), strict=True))
    schema = {"properties": {k: {"type": v} for k, v in types.items()}, "required": list(value)}
    tokens = vocabulary.tokenize("\n" + json.dumps(value, ensure_ascii=False))
    tokens = tokens[len(vocabulary.tokenize("\n")) :]
    run = Run(
        ReplyDecoderFactory(vocabulary).start(plan_completion(Constraint(schema), ())), vocabulary
    ).obey()
    sampled = 0
    while not run.reply.reason:
        run.accept(tokens[len(run.tokens)]).obey()
        sampled += 1
    assert run.tokens == [*tokens, vocabulary.eos]
    assert sampled <= len(tokens) / 3


@pytest.mark.parametrize("template", [CODER, OSS])
def test_a_call_is_required_among_the_most_tools_allowed(speakers, llama_source, template):
    vocabulary = Vocabulary.load(llama_source / "models" / "ggml-vocab-gpt-2.gguf")
    model = Talker(Speaker(vocabulary, speakers[template].chat.template_source))
    names = [f"mcp__server_{n % 7}__{n}_list_issues" for n in range(limits.TOOLS)]
    tools = tuple(Tool(name, "", {}) for name in names)
    choice = ToolChoice("required", parallel=False)
    run = model.start(tools=tools, tool_choice=choice, thinking=Thinking(budget=0)).babble(0)
    [(name, _)] = run.said.calls
    assert name in names


def test_a_costly_part_is_relaxed_unless_there_are_too_many(talker, monkeypatch):
    monkeypatch.setattr(faults, "TRIAL_SECONDS", 0.1)
    steps = {f"n{n}": {"type": "integer", "multipleOf": 900_001 + 2 * n} for n in range(50)}
    spec = plan_completion(Constraint(steps["n0"], strict=False), ())
    assert talker(CODER).run(spec).write("7").end().said.text == "7"
    monkeypatch.setattr(faults, "REQUEST_SECONDS", 0.3)
    with pytest.raises(RequestError, match="schemas and grammars take over"):
        plan_completion(Constraint({"properties": steps}, strict=False), ())


def test_a_killed_trial_does_not_condemn_a_grammar_for_good(monkeypatch):
    grammar, call = 'start: "tried twice"', sandbox.call
    with monkeypatch.context() as patch:
        patch.setattr(faults, "_COSTLY_SECONDS", 0)
        patch.setattr(sandbox, "call", lambda *_: call(1, signal.raise_signal, signal.SIGKILL))
        assert "too much time" in faults.fault(grammar)
    assert faults.fault(grammar) == ""
