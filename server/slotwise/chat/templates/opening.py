"""The end of a prompt: the start of the turn that the model is to write, with any prefill."""

from typing import NamedTuple

from slotwise.chat.families.frames import Span
from slotwise.chat.memo import memoized
from slotwise.chat.templates.adapter import TemplateAdapter
from slotwise.chat.templates.repairs import Messages
from slotwise.chat.templates.tidying import Said
from slotwise.core.messages import Json, Tool
from slotwise.core.text import common_start


class Rendered(NamedTuple):
    """A prompt, with clients' text still quoted."""

    past: str
    opening: str = ""


class TurnOpener:
    """Adds the generation prompt to a history, and knows where that begins."""

    def __init__(self, adapter: TemplateAdapter) -> None:
        self._adapter = adapter
        self._opening = memoized(self._probe_opening, 64)

    def open(self, messages: Messages, tools: list[Tool], variables: Json) -> Rendered:
        adapter, after_result = self._adapter, messages[-1].role == "tool"
        text = adapter.render(messages, tools, variables)
        # A small history nearly always has the same one, and saves rendering a long one twice.
        opening = self._opening("user call result" if after_result else "user", variables)
        if not text.endswith(opening):
            opening = text[_shared(text, adapter.render(messages, tools, variables, False)) :]
        if not opening and after_result and _ends_turn(adapter, text):
            # Where results lie inside the model's turn, a template may end it and open no other.
            return Rendered(text, self._opening("user", variables))
        return Rendered(text.removesuffix(opening), opening)

    def _probe_opening(self, outline: str, variables: Json) -> str:
        text = self._adapter.probe(outline, variables)
        return text[_shared(text, self._adapter.probe(outline, variables, closed=True)) :]


def _ends_turn(adapter: TemplateAdapter, text: str) -> bool:
    ending = adapter.probe("user answer", closed=True).partition("mark10")[2]
    return bool(ending.strip()) and text.endswith(ending)


def continue_turn(
    adapter: TemplateAdapter, opened: Rendered, prefill: Said, variables: Json, tags: Span
) -> Rendered:
    """Starts the turn as the template would start a finished one, and stops inside its text."""
    reasoning, answer = prefill
    thinks = bool(reasoning) or answer is None
    asked = adapter.probe("user", variables)
    done = adapter.probe("user thought+answer" if thinks else "user answer", variables, closed=True)
    head, found, _ = done.partition("thought1" if answer is None else "mark10")
    shared = _shared(asked, head)
    text = opened.past + opened.opening
    shown = not thinks or "thought1" in done
    if not (found and shown and "mark00" in asked[:shared] and text.endswith(asked[shared:])):
        return Rendered(opened.past, _spelled(opened.opening, prefill, tags))
    kept = text.removesuffix(asked[shared:])
    added = head[shared:].replace("thought1", reasoning)
    text = kept + added + (reasoning if answer is None else answer)
    start = min(len(opened.past), len(kept))
    return Rendered(text[:start], text[start:])


def _spelled(opening: str, prefill: Said, tags: Span) -> str:
    """The same from the format's markers, for templates that print no reasoning."""
    reasoning, answer = prefill
    is_open = opening.rstrip().endswith(tags.open.strip())
    if not is_open and (reasoning or answer is None):
        opening, is_open = opening.partition(tags.open)[0] + tags.opening, True
    if answer is None:
        return opening + reasoning
    return opening + reasoning + (tags.closing if is_open else "") + answer


def _shared(text: str, other: str) -> int:
    """The length of the common start, which does not end inside a marker."""
    shared = other if text.startswith(other) else common_start(text, other)
    last = shared.rfind("<", -32)
    parted = last >= 0 and ">" not in shared[last:] and shared != other
    return last if parted else len(shared)
