"""The end of a prompt: the start of the turn that the model is to write, with any prefill."""

from typing import NamedTuple

from slotwise.chat.boundaries import common_start
from slotwise.chat.frames import Span
from slotwise.chat.history import History
from slotwise.chat.repairs import Messages
from slotwise.chat.tidying import Said
from slotwise.core.messages import Json, Tool


class Rendered(NamedTuple):
    """A prompt, with clients' text still quoted."""

    past: str
    opening: str = ""


def open_turn(history: History, messages: Messages, tools: list[Tool], variables: Json) -> Rendered:
    """The history with its generation prompt, which is what `add_generation_prompt` adds."""
    text = history.render(messages, tools, variables)
    # A small history nearly always has the same one, and saves rendering a long one twice.
    opening = _opening(history, "UCT" if messages[-1].role == "tool" else "U", variables)
    if not text.endswith(opening):
        opening = text[_shared(text, history.render(messages, tools, variables, False)) :]
    if not opening and messages[-1].role == "tool" and _ends_turn(history, text):
        # Where results lie inside the model's turn, a template may end that turn and open no other.
        return Rendered(text, _opening(history, "U", variables))
    return Rendered(text.removesuffix(opening), opening)


def _opening(history: History, letters: str, variables: Json) -> str:
    text = history.probe(letters, variables)
    return text[_shared(text, history.probe(letters, variables, closed=True)) :]


def _ends_turn(history: History, text: str) -> bool:
    ending = history.probe("UA", closed=True).partition("mark10")[2]
    return bool(ending.strip()) and text.endswith(ending)


def continue_turn(
    history: History, opened: Rendered, prefill: Said, variables: Json, thought: Span
) -> Rendered:
    """Starts the turn as the template would start a finished one, and stops inside its text."""
    reasoning, answer = prefill
    thinks = bool(reasoning) or answer is None
    asked = history.probe("U", variables)
    done = history.probe("UR" if thinks else "UA", variables, closed=True)
    head, found, _ = done.partition("thought1" if answer is None else "mark10")
    shared = _shared(asked, head)
    text = opened.past + opened.opening
    shown = not thinks or "thought1" in done
    if not (found and shown and "mark00" in asked[:shared] and text.endswith(asked[shared:])):
        return Rendered(opened.past, _spelled(opened.opening, prefill, thought))
    kept = text.removesuffix(asked[shared:])
    added = head[shared:].replace("thought1", reasoning)
    text = kept + added + (reasoning if answer is None else answer)
    start = min(len(opened.past), len(kept))
    return Rendered(text[:start], text[start:])


def _spelled(opening: str, prefill: Said, thought: Span) -> str:
    """The same from the format's markers, for templates that print no reasoning."""
    reasoning, answer = prefill
    is_open = opening.rstrip().endswith(thought.open.strip())
    if not is_open and (reasoning or answer is None):
        opening, is_open = opening.partition(thought.open)[0] + thought.open, True
    if answer is None:
        return opening + reasoning
    return opening + reasoning + (thought.close if is_open else "") + answer


def _shared(text: str, other: str) -> int:
    """The length of the common start, which does not end inside a marker."""
    shared = other if text.startswith(other) else common_start(text, other)
    last = shared.rfind("<", -32)
    parted = last >= 0 and ">" not in shared[last:] and shared != other
    return last if parted else len(shared)
