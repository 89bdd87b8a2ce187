"""Brings the many ways in which clients say the same thing to one, whatever the template."""

import re
from collections.abc import Sequence
from itertools import takewhile

from msgspec.structs import replace

from slotwise.chat.repairs import joined, rounds
from slotwise.core.messages import Message

# Claude Code opens its system prompt with a line that is new in every request, so that no prompt
# would share anything with the last. The fields are meant for a billing service, not the model.
NONCE = re.compile(r"^x-anthropic-billing-header:(?: *[\w.-]+=[^;\n]*(?:;|$))*\s*", re.MULTILINE)


def tidy(messages: Sequence[Message], thought: tuple[str, str]) -> list[Message]:
    """At most one system message leads the result, and reasoning is in its own field."""
    tidied = []
    for message, results in rounds(messages):
        # Most templates print no ids, so only its place says which call a result answers.
        places = {call.id: place for place, call in enumerate(message.calls)}
        if len(places) > 1 and all(result.call_id in places for result in results):
            results.sort(key=lambda result: places[result.call_id or ""])
        tidied += [_tidy(message, thought), *results]
    leading = list(takewhile(lambda message: message.role == "system", tidied))
    rest = [m for m in tidied[len(leading) :] if m.role != "system" or m.content]
    if not leading:
        return rest
    return [replace(leading[0], content=joined(*(m.content for m in leading))), *rest]


def _tidy(message: Message, thought: tuple[str, str]) -> Message:
    if message.role in ("system", "developer"):
        return replace(message, role="system", content=NONCE.sub("", message.content))
    if message.role != "assistant":
        return message
    for opening, closing in (thought, ("<think>", "</think>")):
        text = message.content.lstrip()
        if opening and text.startswith(opening):
            reasoning, closed, answer = text.removeprefix(opening).partition(closing)
            reasoning = reasoning.strip("\n") if closed else reasoning.lstrip("\n")
            # A reply in the deepseek-legacy format has the same thought in both places.
            if reasoning.strip() != message.reasoning.strip():
                reasoning = joined(message.reasoning, reasoning)
            return replace(message, content=answer.lstrip("\n"), reasoning=reasoning)
    return message
