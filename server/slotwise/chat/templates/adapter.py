"""Renders any history through a template, by finding out at load what the template can take.

Nothing here knows a model family. Each repair comes with small histories that have its fault, and
is used only if the template refuses or garbles those without it, and does better with it.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from slotwise.chat.families.frames import Span
from slotwise.chat.templates import repairs
from slotwise.chat.templates.jinja import Template, TemplateError
from slotwise.chat.templates.probes import TOOL, sketch
from slotwise.chat.templates.repairs import Messages
from slotwise.chat.templates.shapes import REASONING_KEYS, Shape, declaration, simplified
from slotwise.core.messages import Json, Tool

Repair = Callable[[Messages], Messages]

_ROUND = "user call result answer"
_LATE_SYSTEM = (
    *("user answer user system", "system user answer user system"),
    *("system user answer system user", "system user call result system"),
)
_UNPAIRED = (
    *("user result", "user answer result", "user call user"),
    *("user call result result", "user call stray-result"),
)
# In the order in which they apply. The histories are outlines for `sketch`.
REPAIRS: tuple[tuple[Repair, tuple[str, ...]], ...] = (
    (repairs.attach_late_system, _LATE_SYSTEM),
    (repairs.pair_results, _UNPAIRED),
    (repairs.merge_runs, ("user answer call result",)),  # here too: it can put text beside a call
    (repairs.call_text_into_reasoning, ("user thought+answer+call result",)),
    (repairs.call_text_into_result, ("user answer+call result",)),
    (repairs.call_text_apart, ("user answer+call result",)),
    (repairs.one_call_a_turn, ("user call+call result result",)),
    (repairs.system_into_user, ("system user",)),
    (repairs.attach_user_to_result, ("user call result user",)),
    (repairs.system_into_last_user, ("system user call result",)),
    (repairs.user_before_first_call, ("call result user",)),
    (repairs.supply_user, ("system", "call result")),
    (repairs.open_with_user, ("answer user", "system answer user")),
    (repairs.merge_runs, ("user user", "user answer answer user")),
    (repairs.fill_empty_turns, ("user empty user",)),
    (repairs.name_results, ("user call result",)),
    (repairs.ids_from_names, ("user named-call result",)),
    (repairs.nine_character_ids, ("user call result",)),
)


class TemplateAdapter:
    def __init__(self, template: Template) -> None:
        self.template = template
        self._repairs: list[Repair] = []
        self.shape = Shape()
        self._fit_shape()
        # From the last to the first, since an earlier repair may rely on a later one.
        for repair, faults in reversed(REPAIRS):
            without = self._score(faults)
            self._repairs.insert(0, repair)
            if without == 0 or self._score(faults) >= without:
                self._repairs.remove(repair)
        round_ = self.probe(_ROUND)
        self.lists_tools = TOOL.description in round_
        self.shows_calls = "value10" in round_
        self.shows_results = "mark20" in round_
        self.shows_reasoning = self._prints_reasoning()
        self.between_parts = self._between_parts()

    def render(
        self,
        messages: Messages,
        tools: Sequence[Tool] = (),
        variables: Json | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        for repair in self._repairs:
            messages = repair(messages)
        try:
            return self._render(messages, tools, variables, add_generation_prompt)
        except TemplateError:
            # Templates that walk a schema stumble over what their authors did not think of.
            plainer = [tool if self._takes(tool, variables) else simplified(tool) for tool in tools]
            if plainer == list(tools):
                raise
        return self._render(messages, plainer, variables, add_generation_prompt)

    def _takes(self, tool: Tool, variables: Json | None) -> bool:
        with suppress(TemplateError):
            return bool(self._render(sketch("user"), [tool], variables, True))
        return False

    def _render(
        self, messages: Messages, tools: Sequence[Tool], variables: Json | None, opened: bool
    ) -> str:
        declared = [declaration(tool) for tool in tools]
        if "functions" in self.template.variables:  # the older name, which holds text
            functions = json.dumps(declared, ensure_ascii=False) if declared else ""
            variables = {"functions": functions, **(variables or {})}
        shaped = [self.shape.message(message) for message in messages]
        return self.template.render(shaped, declared, variables, add_generation_prompt=opened)

    def probe(self, outline: str, variables: Json | None = None, *, closed: bool = False) -> str:
        """What the template makes of a sketch. Empty if it refuses."""
        messages = sketch(outline)
        tools = [TOOL] if any(message.calls for message in messages) else []
        with suppress(TemplateError):
            variables = {"enable_thinking": True, **(variables or {})}
            return self.render(messages, tools, variables, not closed)
        return ""

    def leaves_reasoning_in_text(self, tags: Span) -> bool:
        """Whether the template knows of reasoning, has no field for it, and prints it as it is."""
        if self.shows_reasoning or tags.close not in self.template.source:
            return False
        question, answer, then = sketch("user thought+answer user")
        answer = repairs.reasoning_as_text(answer, tags)
        with suppress(TemplateError):
            text = self.render([question, answer, then], variables={"enable_thinking": True})
            return text.startswith(self.probe("user") + answer.content)
        return False

    def needs(self, repair: Repair) -> bool:
        return repair in self._repairs

    def _fit_shape(self) -> None:
        # Calls are rendered at their most acceptable, so that only the shape can be at fault.
        self._repairs = [repairs.name_results, repairs.nine_character_ids]
        self._prefer("parts", [True], lambda: not self._score(["user"]))
        self._prefer("reasoning_always", [True], lambda: not self._score(["user answer user"]))
        self._prefer("text_arguments", [True], lambda: "value10" in self.probe(_ROUND))
        self._prefer("reasoning_key", REASONING_KEYS, self._prints_reasoning)
        self._repairs = []

    def _prefer(self, field: str, values: Iterable[Any], works: Callable[[], bool]) -> None:
        """Keeps the present shape unless it fails, and works with another value in this field."""
        present = self.shape
        for shape in [present, *(present._replace(**{field: value}) for value in values)]:
            self.shape = shape
            if works():
                return
        self.shape = present

    def _between_parts(self) -> str:
        """What the template puts between two parts of a message, if that is no markup."""
        parts = [{"type": "text", "text": text} for text in ("mark00", "mark01")]
        with suppress(TemplateError):
            text = self.template.render([{"role": "user", "content": parts}])
            if found := re.search(r"mark00(\s*)mark01", text):
                return found[1]
        return "\n"

    def _prints_reasoning(self) -> bool:
        text = self.probe("user thought+call result")
        text += self.probe("user thought+answer", closed=True)
        return "thought1" in text and not re.search("['\"]thinking", text)  # the parts, printed

    def _score(self, sketches: Iterable[str]) -> int:
        """How much is wrong with the renderings: 0 if every text shows, in its place."""
        return sum(self._faults(outline) for outline in sketches)

    def _faults(self, outline: str) -> int:
        text = self.probe(outline)
        if not text:
            return 100
        messages = sketch(outline)
        expected = re.findall(r"(?:mark|value)\d+", repr(messages))
        # Templates may place a first system prompt, and all of a turn with calls, as they like.
        turns = messages[1:] if messages[0].role == "system" else messages
        fixed = [message.content for message in turns if message.content and not message.calls]
        places = [text.rfind(mark) for mark in fixed if mark in text]
        return sum(mark not in text for mark in expected) + (places != sorted(places))
