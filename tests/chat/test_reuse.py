"""What lets the prompt cache work: prompts that repeat, and offsets where they part."""

import pytest

from slotwise.core.messages import Message, Parts, Tool
from tests.support.chats import (
    GLM,
    NEM,
    OSS,
    Q35,
    QC,
    READ,
    assistant,
    calling,
    result,
    system,
    user,
)


@pytest.mark.parametrize("end", ["\n", ""])
def test_a_changing_billing_line_changes_nothing(everywhere, end):
    def check(speaker):
        line = "x-anthropic-billing-header: cc_version=1.0; cch=00001;"
        expected = speaker.text(system("Be brief; x=1;"), user())
        assert speaker.text(system(f"{line}{end}Be brief; x=1;"), user()) == expected
        assert speaker.text(system(Parts(line, "Be brief; x=1;")), user()) == expected
        assert speaker.text(system(line), system("Be brief; x=1;"), user()) == expected

    everywhere(check)


@pytest.mark.parametrize(
    "name", [Q35, QC, NEM, GLM, OSS, "google-gemma-4-31B-it", "chatml-thinking"]
)
def test_offsets_are_where_prompts_part(speakers, name):
    speaker = speakers[name]
    messages = [system("S."), user("1"), assistant("2"), user("3"), calling("4"), result("4", "5")]
    prompt = speaker.prompt(*messages)
    assert [role for _, role in prompt.messages] == [message.role for message in messages]
    ends = [offset for offset, _ in prompt.messages[1:]] + [prompt.reply_at]
    for place, ((offset, role), end) in enumerate(zip(prompt.messages, ends, strict=True)):
        assert messages[place].content in speaker.spell(prompt.tokens[offset:end])
        other = speaker.prompt(*messages[:place], Message(role, " x", call_id="4"))
        assert other.tokens[:offset] == prompt.tokens[:offset]


def test_the_reply_starts_where_the_next_turn_parts(everywhere):
    def check(speaker):
        first = speaker.prompt(user("Why?"), tools=())
        second = speaker.prompt(user("Why?"), assistant("So.", "Hm."), user(), tools=())
        assert first.tokens[: first.reply_at] == second.tokens[: first.reply_at]
        assert "Why?" in speaker.spell(first.tokens[: first.reply_at + 1])

    # This one ends every history with a system message of its own.
    everywhere(check, but=["CohereForAI-c4ai-command-r-plus-tool_use"])


def test_a_tool_that_is_loaded_later_changes_no_earlier_token(everywhere):
    def check(speaker):
        tools = (READ, Tool("late", "Comes later.", deferred=True))
        prompt, reply = speaker.prepare(user(), tools=tools)
        assert (prompt, set(reply.tools)) == (speaker.prompt(user()), {"read", "late"})

    everywhere(check)
