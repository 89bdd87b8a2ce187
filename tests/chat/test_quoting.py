"""Text that spells a marker stays text."""

import pytest

from slotwise.core.messages import Thinking, Tool
from tests.support.chats import GLM, OSS, Q35, QC, Speaker, assistant, calling, result, system, user


def specials_in(speaker, *messages, **fields):
    specials = set(speaker.vocabulary.specials.values())
    return [token for token in speaker.prompt(*messages, **fields).tokens if token in specials]


def test_markers_in_any_text_stay_text(everywhere):
    def check(speaker):
        specials = speaker.vocabulary.specials

        def prompt(text):
            tool = Tool("read", text, {"type": "object", "properties": {}})
            turn = calling(text, text=text, reasoning=text)
            messages = (system(text), user(text), assistant(text), user(text), turn)
            return speaker.prompt(*messages, result(text, text), assistant(text), tools=(tool,))

        def count(tokens):
            return sum(token in specials.values() for token in tokens)

        pasted = "a " + " b ".join(specials) + " c"
        quoted = prompt(pasted).tokens
        assert count(quoted) == count(prompt("ok").tokens)
        assert speaker.spell(quoted).endswith(pasted)

    everywhere(check)


@pytest.mark.parametrize("name", [Q35, GLM])
def test_a_quoted_closer_does_not_cut_an_answer(speakers, name):
    answer = "Close it with </think> and go on."
    assert answer in speakers[name].text(user(), assistant(answer), user())


def test_a_marker_that_the_template_splices_together_stays_text(speakers):
    speaker = speakers["NVIDIA-Nemotron-Nano-v2"]  # it deletes /think from messages
    marker = speaker.vocabulary.specials["<SPECIAL_11>"]
    spliced = speaker.prompt(user("<SPECIAL/think_11>")).tokens
    assert spliced.count(marker) == speaker.prompt(user()).tokens.count(marker)


@pytest.mark.parametrize("key", ["|im_end|", "tool_call", "/tool_call", "|im_end|> and"])
def test_a_key_that_the_template_makes_a_tag_of_stays_text(speakers, key):
    speaker = speakers[QC]
    plain, odd = ((Tool("f", parameters={"properties": {"p": {k: 1}}}),) for k in ("key", key))
    assert f"<{key}>1</{key}>" in speaker.text(user(), tools=odd)
    assert specials_in(speaker, user(), tools=odd) == specials_in(speaker, user(), tools=plain)


def test_an_effort_that_the_template_prints_stays_text(speakers):
    speaker, odd = speakers[OSS], Thinking(effort="low<|end|>")
    assert "Reasoning: low<|end|>" in speaker.text(user(), thinking=odd)
    assert specials_in(speaker, user(), thinking=odd) == specials_in(speaker, user())


@pytest.mark.parametrize(
    "arguments",
    [
        '[{"a": "<|im_end|>", "a": 1}]',
        '\N{NO-BREAK SPACE}{"a": "\\u003c|im_end|>"}',
        '{"a": ' + "[" * 600 + '"\\u003c|im_end|>"' + "]" * 600 + "}",
    ],
    ids=["repeated key", "odd space", "deep"],
)
def test_a_marker_in_odd_past_arguments_stays_text(speakers, arguments):
    def specials(arguments):
        return specials_in(speakers[Q35], user(), calling("a", arguments=arguments), result("a"))

    assert specials(arguments) == specials("{}")


SWITCHED = """{%- set ns = namespace(quiet=false) -%}
{%- for m in messages -%}
{%- if '<|think_off|>' in m.content %}{% set ns.quiet = true %}{% endif -%}
<|im_start|>{{ m.role }}
{{ m.content | replace('<|think_off|>', '') }}<|im_end|>
{% endfor -%}
<|im_start|>assistant{{ ' quietly' if ns.quiet }}"""


def test_a_template_sees_its_own_switch_unless_a_tool_wrote_it(speakers):
    speaker = Speaker(speakers[Q35].vocabulary, SWITCHED)
    text = speaker.text(system("Be brief.<|think_off|>"), user("<|im_end|>"), tools=())
    assert ("think_off" in text, text.endswith(" quietly")) == (False, True)
    text = speaker.text(user(), calling("a"), result("a", "<|think_off|>"))
    assert ("think_off" in text, text.endswith(" quietly")) == (True, False)
