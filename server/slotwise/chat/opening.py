"""The end of a prompt: the start of the turn that the model is to write, with any prefill."""

from typing import NamedTuple

from slotwise.chat.boundaries import common_start
from slotwise.chat.history import History
from slotwise.chat.repairs import Messages
from slotwise.core.messages import Json, Message, Tool


class Rendered(NamedTuple):
    """A prompt, with clients' text still quoted."""

    past: str
    opening: str = ""


def open_turn(history: History, messages: Messages, tools: list[Tool], variables: Json) -> Rendered:
    """The history with its generation prompt, which is what `add_generation_prompt` adds."""
    text = history.render(messages, tools, variables)
    # A small history nearly always has the same one, and saves rendering a long one twice.
    letters = "UCT" if messages[-1].role == "tool" else "U"
    small = history.probe(letters, variables)
    opening = small[_shared(small, history.probe(letters, variables, closed=True)) :]
    if not text.endswith(opening):
        opening = text[_shared(text, history.render(messages, tools, variables, False)) :]
    return Rendered(text.removesuffix(opening), opening)


def continue_turn(
    history: History, opened: Rendered, prefill: Message, variables: Json, thought: tuple[str, str]
) -> Rendered:
    """Starts the turn as the template would start a finished one, and stops inside its text."""
    asked = history.probe("U", variables)
    done = history.probe("UR" if prefill.reasoning else "UA", variables, closed=True)
    head, found, _ = done.partition("mark10" if prefill.content else "thought1")
    shared = _shared(asked, head)
    text = opened.past + opened.opening
    shown = not prefill.reasoning or "thought1" in done
    if not (found and shown and "mark00" in asked[:shared] and text.endswith(asked[shared:])):
        return Rendered(opened.past, _spelled(opened.opening, prefill, thought))
    kept = text.removesuffix(asked[shared:])
    added = head[shared:].replace("thought1", prefill.reasoning)
    text = kept + added + (prefill.content or prefill.reasoning)
    start = min(len(opened.past), len(kept))
    return Rendered(text[:start], text[start:])


def _spelled(opening: str, prefill: Message, thought: tuple[str, str]) -> str:
    """The same from the format's markers, for templates that print no reasoning."""
    start, end = thought
    is_open = opening.rstrip().endswith(start.strip())
    if prefill.reasoning and not is_open:
        opening = opening.partition(start)[0] + start
    closing = end if prefill.content and (is_open or prefill.reasoning) else ""
    return opening + prefill.reasoning + closing + prefill.content


def _shared(text: str, other: str) -> int:
    """The length of the common start, which does not end inside a marker."""
    shared = other if text.startswith(other) else common_start(text, other)
    last = shared.rfind("<", -32)
    parted = last >= 0 and ">" not in shared[last:] and shared != other
    return last if parted else len(shared)
