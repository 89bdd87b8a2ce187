"""Every real template: what it renders is read back, and its grammar accepts it."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from slotwise.chat.families.formats import FORMATS
from slotwise.chat.families.frames import GEMMA_QUOTE, Tags
from slotwise.chat.spec import Region
from slotwise.core.errors import StartupError
from slotwise.core.messages import Constraint, Message, Thinking, Tool, ToolCall, ToolChoice
from tests.support.chats import READ, result, user
from tests.support.replies import Refused, Said, parse, split

# A template of each format.
EXAMPLES = {
    "apertus": "Apertus-8B-Instruct",
    "apriel": "Apriel-1.6-15b-Thinker-fixed",
    "cohere-2": "Cohere2MoE",
    "command-r": "CohereForAI-c4ai-command-r-plus-tool_use",
    "command-r7b": "CohereForAI-c4ai-command-r7b-12-2024-tool_use",
    "deepseek-r1": "llama-cpp-deepseek-r1",
    "deepseek-v3": "deepseek-ai-DeepSeek-V3.1",
    "deepseek-v3.2": "deepseek-ai-DeepSeek-V3.2",
    "deepseek-v4": "deepseek-ai-DeepSeek-V4",
    "firefunction": "fireworks-ai-llama-3-firefunction-v2",
    "functionary-3.1": "meetkai-functionary-medium-v3.1",
    "functionary-3.2": "meetkai-functionary-medium-v3.2",
    "gemma-4": "google-gemma-4-31B-it",
    "generic": "google-gemma-2-2b-it",
    "gigachat-3.1": "GigaChat3.1-10B-A1.8B",
    "glm": "GLM-4.7-Flash",
    "granite-3": "ibm-granite-granite-3.3-2B-Instruct",
    "harmony": "openai-gpt-oss-120b",
    "hermes": "Qwen-Qwen3-0.6B",
    "hunyuan-3": "tencent-Hy3",
    "inkling": "thinkingmachines-Inkling",
    "k2-horizon": "IFM-K2-Horizon",
    "kimi-k2": "Kimi-K2-Thinking",
    "kimi-k3": "Kimi-K3",
    "lfm-2": "LFM2.5-8B-A1B",
    "llama-3": "meta-llama-Llama-3.1-8B-Instruct",
    "minicpm-5": "openbmb-MiniCPM5-1B",
    "minimax-m1": "MiniMax-M1",
    "minimax-m2": "MiniMax-M2",
    "mistral": "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistral-ids": "Mistral-Small-3.2-24B-Instruct-2506",
    "mistral-nemo": "mistralai-Mistral-Nemo-Instruct-2407",
    "muse": "muse-spark",
    "nemotron-2": "NVIDIA-Nemotron-Nano-v2",
    "qwen-xml": "Qwen3.5-4B",
    "seed-oss": "ByteDance-Seed-OSS",
    "solar": "upstage-Solar-Open-100B",
}
WITHOUT_TOOLS = {
    *("HuggingFaceTB-SmolLM3-3B", "google-gemma-2-2b-it"),
    *("llama-cpp-rwkv-world", "microsoft-Phi-3.5-mini-instruct", "chatml"),
}
UNSUPPORTED = {"GigaChat3-10B-A1.8B", "MiniMax-M3"}
# Tokens that end a turn in the real models, where the test vocabularies do not know it.
OTHER_ENDS = (
    *("<|tools_suffix|>", "<|observation|>", "<|message_sep|>", "[e~[", "<sep>", "\n\nUser:"),
    *("</assistant>", "<｜hy_eos:", "<|content_model_end_sampling|>", "<|START_OF_TURN_TOKEN|>"),
)


def described(**properties):
    return {name: {"description": "-", **schema} for name, schema in properties.items()}


ITEM = {"type": "object", "properties": described(n={"type": "number"}, tag={"type": "string"})}
EDIT_SCHEMA = {
    "type": "object",
    "properties": described(
        text={"type": "string"},
        zip={"type": "string"},
        count={"type": "integer", "minimum": -9, "maximum": 9},
        force={"type": "boolean"},
        mode={"type": "string", "enum": ["fast", "safe"]},
        items={"type": "array", "items": ITEM},
    ),
    "required": ["text", "count"],
}
EDIT = Tool("edit", "Edits.", EDIT_SCHEMA)
ARGUMENTS = {
    "count": -3,
    "text": '  if a < b:\n    say("é 🦙\\n")\n',
    "zip": "00750",
    "force": True,
    "mode": "safe",
    "items": [{"tag": "x y", "n": 1.5}],
}
CALLS = (("edit", ARGUMENTS), ("read", {"path": "a.py"}))
TOOLS = (READ, EDIT)


def test_each_format_is_found_from_its_template(speakers):
    found = {name: each.chat.format.name for name, each in speakers.items()}
    assert {name: found[EXAMPLES[name]] for name in FORMATS} == {name: name for name in FORMATS}
    generic = {name for name in found if found[name] == "generic"}
    assert generic == WITHOUT_TOOLS | UNSUPPORTED


def test_the_manual_lists_every_format():
    manual = (Path(__file__).parents[2] / "docs" / "reasoning-and-tools.md").read_text("utf-8")
    assert [name for name in FORMATS if f"`{name}`" not in manual] == []


def test_the_format_can_be_chosen(talker):
    assert talker("Qwen3.5-4B", chat_format="hermes").format.name == "hermes"
    with pytest.raises(StartupError, match="no format is called 'qwen'; give one of apertus, "):
        talker("Qwen3.5-4B", chat_format="qwen")


def written(talker, *messages):
    """What a model would write for a turn, going by its template, up to its end token."""
    speaker, thought = talker.speaker, talker.format.reasoning
    asked = speaker.text(user("ASKED"), tools=TOOLS)
    whole = speaker.text(user("ASKED"), *messages, tools=TOOLS, add_generation_prompt=False)
    prompt, turn = (text.rpartition("ASKED")[2] for text in (asked, whole))
    if turn.startswith(prompt):
        turn = turn.removeprefix(prompt)
    else:  # the template prints past turns with another start than it gives the next one
        header = prompt.partition(thought.open)[0] if thought.open in prompt else prompt[-17:]
        turn = turn.partition(header)[2].rpartition(thought.close)[2]
        turn = thought.close + turn if talker.plan().start is Region.REASONING else turn
    ends = [talker.vocabulary.piece(token).decode() for token in talker.vocabulary.end_tokens]
    return re.split("|".join(map(re.escape, [*ends, *OTHER_ENDS])), turn)[0]


def test_a_turn_with_calls_reads_back_and_fits_the_grammar(talker, everywhere):
    def check(speaker):
        model, calls = talker(speaker), CALLS
        if model.format.name == "lfm-2":  # its templates print strings without escaping them
            calls = (("edit", ARGUMENTS | {"text": "  é 🦙\n"}), CALLS[1])
        made = tuple(
            ToolCall(f"id{n}", name, json.dumps(arguments, ensure_ascii=False))
            for n, (name, arguments) in enumerate(calls)
        )
        text = written(
            model, Message("assistant", "", "Plan X.", made), result("id0"), result("id1")
        )
        # Some templates print one call a turn, or no past reasoning.
        expected = Said("Plan X." * ("Plan X." in text), "", calls[: 1 + ("a.py" in text)])
        spec = model.plan(tools=TOOLS)

        @settings(max_examples=8, derandomize=True, database=None, deadline=None)
        @given(st.lists(st.integers(0, len(text)), max_size=40))
        @example(range(len(text)))
        def reads_back(cuts):
            assert parse(spec, split(text, cuts)) == expected

        reads_back()
        for choice in (ToolChoice("auto"), ToolChoice("required")):
            run = model.start(tools=TOOLS, tool_choice=choice).write(text).end()
            assert (run.said, run.reply.reason) == (expected, "tool_calls")
        with pytest.raises(Refused):
            model.start(tools=TOOLS).write(text.replace("zip", "zap"))

    everywhere(check)


def test_a_turn_with_an_answer_reads_back_and_fits_the_grammar(talker, everywhere):
    def check(speaker):
        model, answer = talker(speaker), '{"n": 7}'
        later = [user()] * (model.format.name == "nemotron-2")  # or it leaves the thought open
        text = written(model, Message("assistant", answer, "Plan X."), *later).rstrip()
        expected = Said("Plan X." * ("Plan X." in text), answer)
        assert parse(model.plan(), text) == expected
        assert model.start(tool_choice=ToolChoice("none")).write(text).end().said == expected
        for constraint in (Constraint(ITEM), Constraint(gbnf=f"root ::= {json.dumps(answer)}")):
            run = model.start(constraint=constraint).write(text[: text.index("}") + 1]).end()
            assert run.said == expected

    everywhere(check)


@pytest.mark.parametrize("name", FORMATS)
def test_whatever_a_strict_grammar_allows_is_a_valid_call(talker, name):
    model, tools = talker(EXAMPLES[name]), (Tool("edit", "Edits.", EDIT_SCHEMA, strict=True),)
    spec = model.plan(
        tools=tools, tool_choice=ToolChoice("required", "edit"), thinking=Thinking(budget=3)
    )
    syntax, closer = model.format.calls.syntax, ""
    if isinstance(syntax, Tags):
        closer = f"{syntax.pad}{syntax.close}\n<" + "|" * (name == "kimi-k3")
    for seed in range(3):
        run = model.run(spec).babble(seed, GEMMA_QUOTE if syntax == "gemma" else closer)
        [(called, arguments)] = run.said.calls
        jsonschema.validate(arguments, EDIT_SCHEMA | {"additionalProperties": False})
        assert (called, run.said.text, run.reply.reason) == ("edit", "", "tool_calls")
