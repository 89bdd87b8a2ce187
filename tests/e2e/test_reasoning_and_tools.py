"""Each leading family on the scripted model, and grammars on a real one."""

import json

import jsonschema
import openai
import pytest

from tests.support.server import Server

SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "limit": {"type": "integer"}},
    "required": ["path"],
}
READ = {"type": "function", "function": {"name": "read", "parameters": SCHEMA}}
CALLS = [("read", {"limit": 5, "path": "é.py"}), ("read", {"path": "b"})]
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}

XML = (
    "<tool_call>\n<function=read>\n<parameter=limit>\n5\n</parameter>\n<parameter=path>\né.py\n"
    "</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=read>\n<parameter=path>\nb\n</parameter>\n</function>\n</tool_call>"
)
JSON = (
    '<tool_call>\n{"name": "read", "arguments": {"limit": 5, "path": "é.py"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "read", "arguments": {"path": "b"}}\n</tool_call>'
)
PAIRS = (
    "<tool_call>read<arg_key>limit</arg_key><arg_value>5</arg_value><arg_key>path</arg_key>"
    "<arg_value>é.py</arg_value></tool_call>"
    "<tool_call>read<arg_key>path</arg_key><arg_value>b</arg_value></tool_call>"
)
CHATML = "<|im_end|>\n<|im_start|>assistant\n"
AGAIN = "<|end|><|start|>assistant"
HARMONY = (
    '<|channel|>commentary to=functions.read <|constrain|>json<|message|>{"limit":5,"path":"é.py"}'
)

# The prompt's end after the user's text; what opens a thought, closes it and opens text; the calls.
FAMILIES = {
    "Qwen3.5-4B": (f"{CHATML}<think>\n", "", "\n</think>\n\n", "", XML),
    "Qwen3-Coder": (CHATML, None, "", "", XML),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (f"{CHATML}<think>\n", "", "\n</think>\n", "", XML),
    "Qwen-Qwen3-0.6B": (CHATML, "<think>\n", "\n</think>\n\n", "", JSON),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": (CHATML, None, "", "", JSON),
    "GLM-4.7-Flash": ("<|assistant|><think>", "", "</think>", "", PAIRS),
    "openai-gpt-oss-120b": (
        *(AGAIN, "<|channel|>analysis<|message|>", AGAIN),
        *("<|channel|>final<|message|>", HARMONY + "<|call|>"),
    ),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, scripted_model):
    cue, opener, closer, text, calls = FAMILIES[request.param]

    def says(thought, rest):
        return rest if opener is None else opener + thought + closer + rest

    script = {
        f"Read.{cue}": says("Two files.", calls),
        f"6*7?{cue}": says("Six sevens.", text + '{"n": 42}'),
        "Six<|end|>": f"<|start|>assistant{text}Cut short.",
    }
    if "</think>" in closer:
        script[f"Six{closer}"] = "Cut short."
    with Server(scripted_model(script, request.param), "-c", 4096, "--temp", 0) as server:
        server.thinks, server.calls = opener is not None, CALLS[: 1 + (closer != AGAIN)]
        server.budget = len("\nSix" if opener == "<think>\n" else "Six")
        yield server


def ask(server, question, streamed=False, **fields):
    """The reasoning, the text, the calls and the finish reason."""
    completions = server.openai.chat.completions
    request = {"model": "any", "messages": [{"role": "user", "content": question}], **fields}
    if streamed:
        with completions.stream(**request) as stream:
            [choice] = stream.get_final_completion().choices
    else:
        [choice] = completions.create(**request).choices
    message = choice.message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or []]
    reasoning = getattr(message, "reasoning_content", None)
    return reasoning or "", message.content or "", calls, choice.finish_reason


def shaped(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize("streamed", [False, True])
def test_a_family_thinks_calls_and_answers(family, streamed):
    for choice in ("auto", "required"):
        said = ask(family, "Read.", streamed, tools=[READ], tool_choice=choice)
        assert said == ("Two files." * family.thinks, "", family.calls, "tool_calls")
    gbnf = {"extra_body": {"grammar": r'root ::= "{\"n\": " [0-9]+ "}"'}}
    for fields in ({}, {"response_format": shaped(NUMBER), "tools": [READ]}, gbnf):
        said = ask(family, "6*7?", streamed, **fields)
        assert said == ("Six sevens." * family.thinks, '{"n": 42}', [], "stop")
    if family.thinks:
        said = ask(family, "6*7?", streamed, extra_body={"reasoning_budget_tokens": family.budget})
        assert said == ("Six", "Cut short.", [], "stop")


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


WORD = {"type": "string", "maxLength": 12}
SMALL = {"type": "integer", "minimum": 1, "maximum": 99}
SHAPES = [
    record(name=WORD, age=SMALL),
    record(mood={"enum": ["glad", "sad", None]}, sure={"type": "boolean"}),
    record(pets={"type": "array", "items": WORD, "minItems": 1, "maxItems": 2}),
    record(home={"$ref": "#/$defs/Town"}) | {"$defs": {"Town": record(town=WORD)}},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]$"}),
    record(size={"anyOf": [SMALL | {"multipleOf": 5}, {"type": "null"}]}),
    {"type": "array", "prefixItems": [SMALL, {"const": "é"}], "items": False, "minItems": 2},
    {"oneOf": [record(kind={"const": "cat"}, lives=SMALL), record(kind={"const": "dog"})]},
    {"allOf": [record(a=SMALL), record(b={"type": "boolean"}), {"maxProperties": 2}]},
    SMALL,
]


def test_fifty_replies_of_a_real_model_fit_their_schemas(smol):
    replies = []
    for seed, schema in enumerate(SHAPES):
        request = {"response_format": shaped(schema), "seed": seed * 5, "n": 5, "max_tokens": 80}
        question = [{"role": "user", "content": "Ann, 31, has a cat. As JSON:"}]
        choices = smol.openai.chat.completions.create(
            model="any", messages=question, **request
        ).choices
        for choice in choices:
            jsonschema.validate(json.loads(choice.message.content), schema)
        replies += choices
    assert [choice.finish_reason for choice in replies] == ["stop"] * 50


def test_a_model_that_knows_no_tools_makes_a_required_call(smol):
    schemas = {"weather": record(city=WORD), "add": record(a=SMALL, b=SMALL)}
    tools = [
        {"type": "function", "function": {"name": n, "parameters": s}} for n, s in schemas.items()
    ]
    named = {"type": "function", "function": {"name": "add"}}
    for seed, choice in enumerate(["required"] * 2 + [named]):
        fields = {"tools": tools, "tool_choice": choice, "seed": seed, "max_tokens": 200}
        _, text, calls, reason = ask(smol, "Say hello.", **fields)
        assert (text, reason) == ("", "tool_calls")
        for name, arguments in calls:
            jsonschema.validate(arguments, schemas[name])
    assert [name for name, _ in calls] == ["add"]


def test_raw_completions_take_a_schema_or_a_grammar(hybrid):
    def complete(**fields):
        return hybrid.http.post("/completion", json={"prompt": "a", "seed": 1, **fields}).json()

    jsonschema.validate(json.loads(complete(json_schema=SHAPES[1])["content"]), SHAPES[1])
    reply = complete(grammar='root ::= "yes" | "nö"', ignore_eos=True)
    assert reply["content"] in ("yes", "nö")


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"response_format": shaped(record(d={"$ref": "#/$defs/Gone"}))}, "at properties.d"),
        ({"extra_body": {"grammar": "root ::= gone"}}, "Undefined rule identifier 'gone'"),
        (
            {"tools": [READ], "tool_choice": {"type": "function", "function": {"name": "no"}}},
            "tool_choice",
        ),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_the_stream(hybrid, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(hybrid, "Hi", streamed=True, **fields)
