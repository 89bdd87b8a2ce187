import asyncio

from slotwise.core.events import PromptToken, Text
from slotwise.core.stats import Stats
from slotwise.engine import messages
from slotwise.engine.stream import EventStream
from slotwise.protocols import limits


def test_a_long_prompts_tokens_reach_the_reader_and_are_no_backlog():
    events = [
        *(PromptToken(id, -1.5, ((7, -0.5),)) for id in range(2 * limits.UNREAD_EVENTS)),
        Text("a"),
    ]
    frame = messages.frame(messages.Update([(1, event) for event in events], Stats()))
    (update,) = messages.FrameReader(messages.WorkerReport).feed(frame)
    stream = EventStream(1, cancel=lambda: None)
    for _, event in update.events:
        stream.put(0, event)
    assert stream.backlog == 1
    assert [event for _, event in asyncio.run(stream.read())] == events
