"""How the reasoning flags and a request's fields combine."""

import pytest

from slotwise.chat.templates.adapter import TemplateAdapter
from slotwise.chat.templates.jinja import Template
from slotwise.chat.templates.thinking import Reasoner
from slotwise.core.errors import RequestError
from slotwise.core.messages import Thinking
from slotwise.core.settings import Settings
from tests.support.chats import assistant, request, user

ON, OFF = "assistant\n<think>\n", "<think>\n\n</think>\n\n"


@pytest.fixture(scope="module")
def decide(real_template):
    """The prompt and the budget, with 100,000 tokens of context left."""
    histories = {}

    def run(template, flags, fields, *, kwargs=None, max_tokens=1000, messages=None):
        if template not in histories:
            histories[template] = TemplateAdapter(Template(real_template(template)))
        asked = request(thinking=Thinking(**fields), template_kwargs=kwargs or {})
        decision = Reasoner(histories[template], Settings(**flags)).decide(asked)
        text = histories[template].render(messages or [user()], variables=decision.variables)
        return text, decision.tokens(max_tokens, 100_000)

    return run


@pytest.mark.parametrize(
    "flags, fields, ending, budget",
    [
        ({}, {}, ON, -1),
        ({"reasoning": "off"}, {}, OFF, 0),
        ({"reasoning": "on", "reasoning_budget": 0}, {}, OFF, 0),
        ({"reasoning_effort": "none"}, {}, OFF, 0),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {}, OFF, 0),
        ({"reasoning_budget": 50}, {}, ON, 50),
        ({"reasoning_effort": "low"}, {}, ON, 200),
        ({"reasoning_effort": "low", "reasoning_budget": 50}, {}, ON, 50),
        ({}, {"enabled": False, "budget": 16}, OFF, 0),
        ({}, {"budget": 0}, OFF, 0),
        ({"reasoning": "on"}, {"effort": "none"}, OFF, 0),
        ({}, {"effort": "medium"}, ON, 500),
        ({}, {"effort": "high", "budget": 16}, ON, 16),
        ({"reasoning_budget": 0}, {"budget": 16}, ON, 16),
        ({"reasoning_budget": 0}, {"budget": -1}, ON, -1),
        ({"reasoning_budget": 0}, {"enabled": True}, ON, -1),
        ({"reasoning_budget": 50}, {"enabled": True}, ON, 50),
        ({"reasoning_budget": 50}, {"effort": "high"}, ON, 800),
        ({"reasoning": "off"}, {"effort": "high"}, ON, 800),
        ({"reasoning": "off"}, {"budget": -1}, OFF, 0),
        ({"reasoning_effort": "none"}, {"enabled": True}, ON, -1),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"enabled": True}, ON, -1),
        ({}, {"default_effort": "medium"}, ON, 500),
        ({}, {"default_effort": "high", "budget": 16}, ON, 16),
        ({}, {"default_effort": "high", "enabled": False}, OFF, 0),
        ({"reasoning": "off"}, {"default_effort": "high"}, OFF, 0),
        ({"reasoning_budget": 0}, {"default_effort": "high"}, OFF, 0),
        ({"reasoning_budget": 20}, {"default_effort": "high"}, ON, 20),
        ({"reasoning_budget": 900}, {"default_effort": "low"}, ON, 200),
        ({"reasoning_effort": "low"}, {"default_effort": "high"}, ON, 200),
    ],
)
def test_the_request_overrides_the_flags(decide, flags, fields, ending, budget):
    text, tokens = decide("Qwen3.5-4B", flags, fields)
    assert (text.endswith(ending), tokens) == (True, budget)


def test_variables_count_as_the_requests_fields(decide):
    text, budget = decide("Qwen3.5-4B", {"reasoning": "on"}, {}, kwargs={"enable_thinking": False})
    assert (text.endswith(OFF), budget) == (True, 0)
    assert decide("Qwen3.5-4B", {}, {}, kwargs={"reasoning_effort": "low"})[1] == 200


@pytest.mark.parametrize("max_tokens, budget", [(None, 8192), (10**9, 50_000)])
def test_an_effort_leaves_room_for_an_answer(decide, max_tokens, budget):
    assert decide("Qwen3.5-4B", {}, {"effort": "medium"}, max_tokens=max_tokens)[1] == budget


def test_an_effort_goes_to_a_template_that_reads_it(decide):
    text, budget = decide("openai-gpt-oss-120b", {"reasoning_effort": "high"}, {"effort": "low"})
    assert ("Reasoning: low" in text, budget) == (True, -1)


def test_an_effort_that_the_template_refuses_becomes_a_budget(decide):
    text, budget = decide("tencent-Hy3", {}, {"effort": "medium"})
    assert ("reasoning_effort:high" in text, budget) == (True, 500)


def test_a_level_of_the_templates_own_is_taken_and_a_typo_is_not(decide):
    assert "reasoning_effort:no_think" in decide("tencent-Hy3", {}, {"effort": "no_think"})[0]
    with pytest.raises(RequestError, match="must be one of"):
        decide("deepseek-ai-DeepSeek-V4", {}, {"effort": "hihg"})


@pytest.mark.parametrize(
    "template, ending",
    [
        ("Kimi-K3", "<|open|>response<|sep|>"),
        ("MiniMax-M3", "</mm:think>"),
        ("deepseek-ai-DeepSeek-V3.1", "</think>"),
        ("Cohere2MoE", "<|END_THINKING|>"),
    ],
)
def test_a_templates_own_switch_is_found(decide, template, ending):
    assert decide(template, {"reasoning": "off"}, {})[0].endswith(ending)
    assert not decide(template, {"reasoning": "on"}, {})[0].endswith(ending)


@pytest.mark.parametrize("flags, kept", [({}, True), ({"reasoning_preserve": False}, False)])
def test_earlier_thoughts_are_kept_where_the_template_offers_it(decide, flags, kept):
    messages = [user(), assistant("So.", "Plan X"), user()]
    assert ("Plan X" in decide("GLM-4.7-Flash", flags, {}, messages=messages)[0]) == kept


@pytest.mark.parametrize(
    "fields, kwargs, param",
    [
        ({"effort": "hihg"}, {}, "reasoning_effort"),
        ({}, {"enable_thinking": "false"}, "chat_template_kwargs"),
    ],
)
def test_nonsense_is_refused(decide, fields, kwargs, param):
    with pytest.raises(RequestError) as refusal:
        decide("Qwen3.5-4B", {}, fields, kwargs=kwargs)
    assert refusal.value.param == param
