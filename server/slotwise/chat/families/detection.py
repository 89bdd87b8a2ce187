"""Which format a model writes: the one whose parser best reads back what its template prints."""

import contextlib
import json
import logging
import re
from collections.abc import Callable

from msgspec.structs import replace

from slotwise.chat.families.formats import FORMATS, REASONING_TAGS
from slotwise.chat.families.frames import THINK, Format, Span
from slotwise.chat.parsing.parser import Parsed, Parser
from slotwise.chat.spec import ReplySpec
from slotwise.chat.templates.probes import TOOL
from slotwise.core.errors import RequestError, StartupError
from slotwise.core.events import CallArguments, Text
from slotwise.core.messages import ChatRequest, Message, Thinking, ToolCall

log = logging.getLogger("slotwise.chat")

Render = Callable[[ChatRequest], str]

_ARGUMENTS = {"key": "valuemark"}
_CALL = ToolCall("call00001", TOOL.name, json.dumps(_ARGUMENTS))
_QUESTION = Message("user", "questionmark")
_ANSWER = Message("assistant", "answermark")
_REASONING = "thoughtmark"
_RESULT = Message("tool", "resultmark", call_id=_CALL.id)


def detect(render: Render, source: str, asked: str | None) -> Format:
    """`asked` is the name of a format, which is then taken on trust."""
    if asked and asked not in FORMATS:
        names = ", ".join(sorted(FORMATS))
        raise StartupError(f"--chat-format: no format is called {asked!r}; give one of {names}")
    prompt = _rendered(render, _QUESTION)
    format = FORMATS[asked] if asked else _best(render, prompt, source + prompt)
    known = [span for span in REASONING_TAGS if span.close in source + prompt]
    if format.reasoning == THINK:
        format = replace(format, reasoning=known[0] if known else THINK, thinks=bool(known))
    format = replace(format, reasoning=_padded(format.reasoning, render))
    log.debug("chat format %s, %s", format.name, "as asked" if asked else "found from the template")
    return format


def _best(render: Render, prompt: str, text: str) -> Format:
    called = _turn(render, prompt, Message("assistant", calls=(_CALL,)), _RESULT)
    readers = [format for format in FORMATS.values() if _reads_call(format, called)]
    if readers:
        # The parser is lenient, so several may. The right one leaves the least markup as text.
        turns = (called, _turn(render, prompt, _ANSWER))
        return min(readers, key=lambda format: sum(_text_left(format, turn) for turn in turns))
    if _ARGUMENTS["key"] in called:
        log.warning("the chat template's tool calls are in no known format: using the generic one")
    hinted = (format for format in FORMATS.values() if format.hint and format.hint in text)
    return next(hinted, FORMATS["generic"])


def _padded(span: Span, render: Render) -> Span:
    """Reasoning tags with the whitespace around them, so that forced ones look as trained."""
    turns = (
        _rendered(render, _QUESTION, replace(_ANSWER, reasoning=_REASONING)),
        _rendered(render, _QUESTION, Message("assistant", "", _REASONING, (_CALL,)), _RESULT),
    )
    opener, closer = re.escape(span.open), re.escape(span.close)
    if found := re.search(rf"{opener}(\n*){_REASONING}(\n*){closer}(\n*)", "\0".join(turns)):
        return replace(span, padding=(found[1], found[2], found[3]))
    # A template that prints no past reasoning may still write an empty block, or open one.
    for thinks in (False, True):
        prompt = _rendered(render, _QUESTION, thinks=thinks)
        if found := re.search(rf"{opener}(\n?)\n?(?:{closer}(\n*))?\Z", prompt):
            return replace(span, padding=(found[1], found[1], found[2] or ""))
    return span


def _rendered(render: Render, *messages: Message, thinks: bool = True) -> str:
    """Empty if the template refuses."""
    with contextlib.suppress(RequestError):
        request = ChatRequest(messages, (TOOL,), thinking=Thinking(enabled=thinks))
        return render(replace(request, add_generation_prompt=len(messages) == 1))
    return ""


def _turn(render: Render, prompt: str, *messages: Message) -> str:
    """An assistant's turn, after its header where the generation prompt shows what that is."""
    header = prompt.rpartition(_QUESTION.content)[2]
    text = _rendered(render, _QUESTION, *messages).rpartition(_QUESTION.content)[2]
    return text.partition(_RESULT.content)[0].removeprefix(header)


def _read(format: Format, text: str) -> list[Parsed]:
    parser = Parser(ReplySpec(format=format, tools={TOOL.name: {}}))
    return parser.feed(text) + parser.finish()


def _reads_call(format: Format, text: str) -> bool:
    pieces = (piece.text for piece in _read(format, text) if isinstance(piece, CallArguments))
    with contextlib.suppress(ValueError):
        return bool(json.loads("".join(pieces)) == _ARGUMENTS)
    return False


def _text_left(format: Format, text: str) -> int:
    return sum(len(piece.text.strip()) for piece in _read(format, text) if isinstance(piece, Text))
