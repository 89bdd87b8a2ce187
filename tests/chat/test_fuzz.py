"""Whatever a model writes, in any format, is read the same way however it is split."""

import json
from contextlib import suppress

import msgspec
import pytest

from slotwise.chat.families.formats import FORMATS
from slotwise.chat.families.frames import literals
from slotwise.chat.parsing.parser import Parser
from slotwise.core.errors import RequestError
from slotwise.core.messages import Message, ToolCall
from slotwise.protocols.turn import Turn
from tests.chat.test_families import CALLS, EXAMPLES, TOOLS, written
from tests.support.chats import result
from tests.support.fuzzing import fuzz, spliced
from tests.support.replies import Refused, split

NOISE = [
    *"{}[]()\"'\\,:=<> \n\t\0é🦙",
    *("read", "edit", "true", "None", "NaN", "-Infinity", "1e999", "\\u", "\\ud800", "\\x0", "```"),
    *('{"name": "read", "arguments": {"path": "a"}}', "[" * 40, "9" * 70),
]


@pytest.mark.parametrize("name", FORMATS)
def test_any_reply_is_read_alike_whole_and_in_pieces(talker, name):
    model = talker(EXAMPLES[name])
    spec, pieces = model.plan(tools=TOOLS), [*filter(None, literals(model.format)), *NOISE]
    calls = tuple(ToolCall(f"id{n}", call[0], json.dumps(call[1])) for n, call in enumerate(CALLS))
    turns = [
        written(model, Message("assistant", "So.", "Hm.", calls), result("id0"), result("id1")),
        written(model, Message("assistant", "An answer.", "A thought.")),
    ]

    def check(chance):
        text = spliced(chance, chance.choices(turns, [4, 1])[0], pieces)
        cut = chance.random() < 0.2
        blocks = read(spec, [text], cut)
        assert read(spec, text, cut) == blocks
        cuts = chance.choices(range(len(text) + 1), k=8)
        assert read(spec, split(text, cuts), cut) == blocks
        for kind, _, arguments, complete in blocks:
            if kind == "call" and complete:
                msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
        with suppress(Refused, RequestError):  # under the grammar, which may stop it
            assert model.run(spec).write(text).end().reply.reason

    fuzz(check, 8, name)


def read(spec, pieces, cut):
    parser, turn = Parser(spec), Turn()
    for event in [each for piece in pieces for each in parser.feed(piece)] + parser.finish(cut=cut):
        turn.add(event)
    return [(block.kind, block.name, block.text, block.complete) for block in turn.blocks]
