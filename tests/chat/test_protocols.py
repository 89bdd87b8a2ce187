"""One conversation, as each protocol's body says it."""

import pytest

from slotwise.protocols.anthropic.request import MessagesBody
from slotwise.protocols.body import convert
from slotwise.protocols.openai.chat import ChatBody
from slotwise.protocols.responses.request import ResponsesBody
from slotwise.protocols.responses.store import ResponseStore
from tests.support.replies import QWEN, Said

PARTS = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("One.", "Two.")]}]
REQUESTS = {
    "chat": convert({"messages": PARTS}, ChatBody).request(),
    "messages": convert({"messages": PARTS}, MessagesBody).request(),
    "responses": convert({"input": PARTS}, ResponsesBody).read(ResponseStore(), "").request,
}


@pytest.mark.parametrize("protocol", REQUESTS)
def test_parts_are_joined_as_the_template_joins_them(speakers, protocol):
    assert "user\nOne.Two.<|im_end|>" in speakers[QWEN].chat.render(REQUESTS[protocol])


@pytest.mark.parametrize("protocol", ["messages", "responses"])
def test_a_thought_that_has_a_block_is_not_in_the_text_too(talker, protocol):
    model = talker(QWEN, reasoning_format="deepseek-legacy")
    _, spec = model.speaker.chat.prepare(REQUESTS[protocol], max_tokens=None, n_ctx=4096)
    assert model.run(spec).write("Sum.\n</think>\n\n3").end().said == Said("Sum.", "3")
