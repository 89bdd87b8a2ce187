"""Rewrites of a history, each for templates that would refuse it or lose part of it.

A repair loses no text, leaves a history alone unless it has the fault, and moves text no further
than to a neighbour, so that the prompt before it stays the same from one request to the next.
"""

import hashlib
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import count, groupby

from msgspec.structs import replace

from slotwise.chat.families.frames import Span
from slotwise.core.messages import Message, ToolCall

Messages = Sequence[Message]

RESULT = Span("<tool_response>", "</tool_response>")


def joined(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def merged(first: Message, second: Message) -> Message:
    return replace(
        first,
        content=joined(first.content, second.content),
        reasoning=joined(first.reasoning, second.reasoning),
        calls=first.calls + second.calls,
    )


def result_as_text(result: Message) -> Message:
    return Message("user", f"{RESULT.open}\n{result.content}\n{RESULT.close}")


def reasoning_as_text(message: Message, tags: Span) -> Message:
    if not message.reasoning:
        return message
    content = tags.opening + message.reasoning + tags.closing + message.content
    return replace(message, content=content, reasoning="")


def rounds(messages: Messages) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, with the results that follow it if it makes calls."""
    at = 0
    while at < len(messages):
        message, end = messages[at], at + 1
        while message.calls and end < len(messages) and messages[end].role == "tool":
            end += 1
        yield message, list(messages[at + 1 : end])
        at = end


def attach_late_system(messages: Messages) -> Messages:
    """A new user turn would make many templates drop the reasoning before it."""
    repaired = list(messages[:1])
    for message in messages[1:]:
        if message.role != "system":
            repaired.append(message)
        elif repaired[-1].role == "assistant":
            repaired.append(replace(message, role="user"))
        else:
            repaired[-1] = merged(repaired[-1], message)
    return repaired


def pair_results(messages: Messages) -> Messages:
    """Gives each call one result, in the calls' order. Results of no call become user text."""
    repaired = []
    for message, results in rounds(messages):
        repaired.append(result_as_text(message) if message.role == "tool" else message)
        if message is not messages[-1]:
            repaired += _answers(message.calls, results)
    return repaired


def _answers(calls: Sequence[ToolCall], results: Messages) -> Messages:
    places = {call.id: place for place, call in enumerate(calls)}
    matched: dict[int, Message] = {}
    spare = []
    for result in results:
        place = places.pop(result.call_id or "", None)
        if place is None:
            spare.append(result)
        else:
            matched[place] = result
    rest = iter(spare)
    answers = [
        replace(matched.get(place) or next(rest, Message("tool")), call_id=call.id)
        for place, call in enumerate(calls)
    ]
    return answers + [result_as_text(result) for result in rest]


def name_results(messages: Messages) -> Messages:
    names = {call.id: call.name for message in messages for call in message.calls}
    return [
        replace(message, name=names.get(message.call_id or "", "tool"))
        if message.role == "tool" and not message.name
        else message
        for message in messages
    ]


def one_call_a_turn(messages: Messages) -> Messages:
    repaired = []
    for message, results in rounds(messages):
        if len(message.calls) < 2:
            repaired += [message, *results]
            continue
        answers = () if message is messages[-1] else _answers(message.calls, results)
        for place, call in enumerate(message.calls):
            turn = Message("assistant") if place else message
            repaired += [replace(turn, calls=(call,)), *answers[place : place + 1]]
        repaired += answers[len(message.calls) :]
    return repaired


def call_text_into_reasoning(messages: Messages) -> Messages:
    return [
        replace(message, content="", reasoning=joined(message.reasoning, message.content))
        if message.calls and message.reasoning
        else message
        for message in messages
    ]


def call_text_into_result(messages: Messages) -> Messages:
    repaired = []
    for message, results in rounds(messages):
        if message.calls and message.content.strip() and message is not messages[-1]:
            results = list(results or _answers(message.calls, ()))
            results[0] = replace(results[0], content=joined(message.content, results[0].content))
            message = replace(message, content="")
        repaired += [message, *results]
    return repaired


def call_text_apart(messages: Messages) -> Messages:
    repaired = []
    for message in messages:
        if message.calls and message.content.strip():
            repaired += [Message("assistant", message.content), replace(message, content="")]
        else:
            repaired.append(message)
    return repaired


def ids_from_names(messages: Messages) -> Messages:
    """For templates that print a call's id alone, because the model spells the name in it."""
    numbers = count()
    repaired = []
    for message, results in rounds(messages):
        calls = tuple(replace(c, id=f"functions.{c.name}:{next(numbers)}") for c in message.calls)
        ids = {old.id: new.id for old, new in zip(message.calls, calls, strict=True)}
        repaired.append(replace(message, calls=calls))
        repaired += [replace(r, call_id=ids.get(r.call_id or "", r.call_id)) for r in results]
    return repaired


def nine_character_ids(messages: Messages) -> Messages:
    def short(id: str) -> str:
        fits = len(id) == 9 and id.isalnum()
        return id if fits else hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]

    repaired = []
    for message in messages:
        calls = tuple(replace(call, id=short(call.id)) for call in message.calls)
        call_id = short(message.call_id or "") if message.role == "tool" else None
        repaired.append(replace(message, calls=calls, call_id=call_id))
    return repaired


def system_into_user(messages: Messages) -> Messages:
    if not messages or messages[0].role != "system":
        return messages
    system, *rest = messages
    if rest and rest[0].role == "user":
        return [replace(rest[0], content=f"{system.content}\n{rest[0].content}"), *rest[1:]]
    return [replace(system, role="user"), *rest]


def system_into_last_user(messages: Messages) -> Messages:
    """For templates that do this themselves, but only while that message is the last of all."""
    if messages[0].role != "system" or messages[-1].role == "user":
        return messages
    messages = supply_user(messages)
    at = max(at for at, message in enumerate(messages) if message.role == "user")
    moved = replace(messages[at], content=joined(messages[0].content, messages[at].content))
    return [*messages[1:at], moved, *messages[at + 1 :]]


def open_with_user(messages: Messages) -> Messages:
    first = next((message.role for message in messages if message.role != "system"), None)
    return messages if first == "user" else _with_empty_user(messages)


def user_before_first_call(messages: Messages) -> Messages:
    """For templates that list the tools in the first turn, whoever's it is."""
    return open_with_user(messages) if any(m.calls for m in messages[:2]) else messages


def supply_user(messages: Messages) -> Messages:
    if any(m.role == "user" and not m.content.startswith(RESULT.open) for m in messages):
        return messages
    return _with_empty_user(messages)


def _with_empty_user(messages: Messages) -> Messages:
    at = int(messages[0].role == "system")
    return [*messages[:at], Message("user"), *messages[at:]]


def attach_user_to_result(messages: Messages) -> Messages:
    repaired: list[Message] = []
    for message in messages:
        if message.role == "user" and repaired and repaired[-1].role == "tool":
            repaired[-1] = merged(repaired[-1], message)
        else:
            repaired.append(message)
    return repaired


def merge_runs(messages: Messages) -> Messages:
    repaired: list[Message] = []
    for role, run in groupby(messages, key=lambda message: message.role):
        same = list(run)
        repaired += same if role == "tool" else [reduce(merged, same)]
    return repaired


def fill_empty_turns(messages: Messages) -> Messages:
    return [
        message if message.content or message.calls else replace(message, content=" ")
        for message in messages
    ]
