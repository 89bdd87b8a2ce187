"""Brings the many ways in which clients say the same thing to one, whatever the template."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from slotwise.chat.families.frames import THINK, Span
from slotwise.chat.templates.repairs import joined, rounds
from slotwise.core.messages import Message, Parts

# Claude Code opens its system prompt with a line that is new in every request, so that no prompt
# would share anything with the last. The fields are meant for a billing service, not the model.
NONCE = re.compile(r"^x-anthropic-billing-header:(?: *[\w.-]+=[^;\n]*(?:;|$))*\s*", re.MULTILINE)


class Said(NamedTuple):
    """The two parts of an assistant's message."""

    reasoning: str
    answer: str | None  # None: the reasoning has not ended


def as_text(message: Message, between_parts: str) -> Message:
    content = message.content
    parts = content.parts if isinstance(content, Parts) else (content,)
    if message.role not in ("system", "developer"):
        return replace(message, content=between_parts.join(parts))
    kept = filter(None, (NONCE.sub("", part) for part in parts))
    return replace(message, role="system", content=between_parts.join(kept))


def tidy(messages: Sequence[Message], tags: Span) -> list[Message]:
    """At most one system message leads the result, and reasoning is in its own field."""
    tidied: list[Message] = []
    for message, results in rounds(messages):
        tidied += _in_order(_tidy(message, tags), results, len(tidied))
    leading = list(takewhile(lambda message: message.role == "system", tidied))
    rest = [m for m in tidied[len(leading) :] if m.role != "system" or m.content]
    if not leading:
        return rest
    return [replace(leading[0], content=joined(*(m.content for m in leading))), *rest]


def said(message: Message, tags: Span) -> Said:
    """Takes leading reasoning out of the content. `tags` are the model's own."""
    text = message.content.lstrip()
    for span in (tags, THINK):
        if span.open and text.startswith(span.open):
            reasoning, closed, answer = text.removeprefix(span.open).partition(span.close)
            reasoning = reasoning.strip("\n") if closed else reasoning.lstrip("\n")
            # A reply in the deepseek-legacy format has the same reasoning in both places.
            if reasoning.strip() != message.reasoning.strip():
                reasoning = joined(message.reasoning, reasoning)
            return Said(reasoning, answer.lstrip("\n") if closed else None)
    return Said(message.reasoning, message.content or None)


def _in_order(turn: Message, results: list[Message], position: int) -> list[Message]:
    """Most templates print no ids, so only its place says which call a result answers."""
    places = {call.id: place for place, call in enumerate(turn.calls) if call.id}
    if len(places) < len(turn.calls):  # ids are missing or shared, so the order is all there is
        ids = [f"call_{position}_{place}" for place in range(len(turn.calls))]
        calls = (replace(call, id=id) for call, id in zip(turn.calls, ids, strict=True))
        answers = [replace(result, call_id=id) for result, id in zip(results, ids, strict=False)]
        return [replace(turn, calls=tuple(calls)), *answers, *results[len(ids) :]]
    if all(result.call_id in places for result in results):
        results = sorted(results, key=lambda result: places[result.call_id or ""])
    return [turn, *results]


def _tidy(message: Message, tags: Span) -> Message:
    if message.role != "assistant":
        return message
    reasoning, answer = said(message, tags)
    # An unclosed tag may be the subject of the answer, and templates drop old reasoning.
    if answer is None and not message.calls:
        return message
    return replace(message, content=answer or "", reasoning=reasoning)
