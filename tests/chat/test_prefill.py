"""A last assistant message is the start of the reply."""

import pytest

from slotwise.core.messages import Thinking
from tests.support.chats import GLM, OSS, Q35, QC, ROUND, assistant, user


def test_an_empty_last_turn_is_dropped(everywhere):
    def check(speaker):
        assert speaker.text(user(), assistant("")) == speaker.text(user())

    everywhere(check)


@pytest.mark.parametrize("earlier", [ROUND[:1], ROUND])
@pytest.mark.parametrize("content, reasoning", [("In short, ", ""), ("So ", "Hm."), ("", "First ")])
def test_a_last_assistant_message_is_continued(everywhere, earlier, content, reasoning):
    def check(speaker):
        prompt = speaker.prompt(*earlier, assistant(content, reasoning))
        text = speaker.spell(prompt.tokens)
        assert text.endswith(content or reasoning)
        assert reasoning in text
        assert (
            speaker.prompt(*earlier).tokens[: prompt.reply_at] == prompt.tokens[: prompt.reply_at]
        )

    everywhere(check)


@pytest.mark.parametrize(
    "name, prefill, ending",
    [
        (Q35, "In short,", "<|im_start|>assistant\n<think>\n\n</think>\n\nIn short,"),
        (Q35, "<think>\nFirst, ", "<|im_start|>assistant\n<think>\nFirst, "),
        (Q35, "<think>", "<|im_start|>assistant\n<think>\n"),
        (Q35, "<think>Hm.</think>", "<|im_start|>assistant\n<think>\nHm.\n</think>\n\n"),
        (Q35, "<think>\n\n</think>\n\n", "<|im_start|>assistant\n<think>\n\n</think>\n\n"),
        (QC, "In short,", "<|im_start|>assistant\nIn short,"),
        (GLM, "In short,", "<|assistant|></think>In short,"),
        (OSS, "In short,", "<|end|><|start|>assistant<|channel|>final<|message|>In short,"),
    ],
)
def test_a_prefill_starts_where_the_model_would_write_it(speakers, name, prefill, ending):
    for thinking in (Thinking(), Thinking(enabled=False)):
        assert speakers[name].text(user(), assistant(prefill), thinking=thinking).endswith(ending)
