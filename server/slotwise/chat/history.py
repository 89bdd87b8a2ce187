"""Renders any history through a template, by finding out at load what the template can take.

Nothing here knows a model family. Each repair comes with small histories that have its fault, and
is used only if the template refuses or garbles those without it, and does better with it.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from slotwise.chat import repairs
from slotwise.chat.repairs import Messages
from slotwise.chat.shapes import REASONING_KEYS, Shape, declaration, simplified
from slotwise.chat.template import Template, TemplateError
from slotwise.core.messages import Json, Message, Role, Tool, ToolCall

Repair = Callable[[Messages], Messages]

TOOL = Tool(
    "probe",
    "Probes.",
    {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "A key."}},
        "required": ["key"],
    },
)

# In the order in which they apply. See `sketch` for the letters.
REPAIRS: tuple[tuple[Repair, tuple[str, ...]], ...] = (
    (repairs.attach_late_system, ("UAUS", "SUAUS", "SUASU", "SUCTS")),
    (repairs.pair_results, ("UT", "UAT", "UCU", "UCTT", "UCX")),
    (repairs.merge_runs, ("UACT",)),  # here too, as it can put text beside a call
    (repairs.call_text_into_reasoning, ("UBT",)),
    (repairs.call_text_into_result, ("UWT",)),
    (repairs.call_text_apart, ("UWT",)),
    (repairs.one_call_a_turn, ("UPTT",)),
    (repairs.system_into_user, ("SU",)),
    (repairs.attach_user_to_result, ("UCTU",)),
    (repairs.system_into_last_user, ("SUCT",)),
    (repairs.user_before_first_call, ("CTU",)),
    (repairs.supply_user, ("S", "CT")),
    (repairs.open_with_user, ("AU", "SAU")),
    (repairs.merge_runs, ("UU", "UAAU")),
    (repairs.fill_empty_turns, ("UEU",)),
    (repairs.name_results, ("UCT",)),
    (repairs.ids_from_names, ("UNT",)),
    (repairs.nine_character_ids, ("UCT",)),
)


def sketch(letters: str) -> list[Message]:
    """A history in which every text is a numbered mark.

    System, User, Assistant; an assistant with Reasoning, or Empty; a Call, With text, after
    Deliberation, with Both, in Parallel, or with a mark for its Name; a Tool result, or one with a
    wrong id (X).
    """
    roles: dict[str, Role] = {"S": "system", "U": "user", "T": "tool", "X": "tool"}
    messages, waiting = [], []
    for place, letter in enumerate(letters):
        text = "" if letter in "CDPNE" else f"mark{place}0"
        name = f"value{place}9" if letter == "N" else TOOL.name
        calls = tuple(
            ToolCall(f"id{place}{n}", name, json.dumps({"key": f"value{place}{n}"}))
            for n in range((letter in "CWDBPN") + (letter == "P"))
        )
        waiting += [call.id for call in calls]
        answers = waiting.pop(0) if letter == "T" and waiting else "unknown"
        messages.append(
            Message(
                roles.get(letter, "assistant"),
                text,
                f"thought{place}" if letter in "RDB" else "",
                calls,
                answers if letter in "TX" else None,
            )
        )
    return messages


class History:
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
        round_ = self.probe("UCTA")
        self.lists_tools = TOOL.description in round_
        self.shows_calls = "value10" in round_
        self.shows_results = "mark20" in round_
        self.shows_reasoning = self._shows_thought()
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
            return bool(self._render(sketch("U"), [tool], variables, True))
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

    def probe(self, letters: str, variables: Json | None = None, *, closed: bool = False) -> str:
        """What the template makes of a sketch. Empty if it refuses."""
        messages = sketch(letters)
        tools = [TOOL] if any(message.calls for message in messages) else []
        with suppress(TemplateError):
            variables = {"enable_thinking": True, **(variables or {})}
            return self.render(messages, tools, variables, not closed)
        return ""

    def needs(self, repair: Repair) -> bool:
        return repair in self._repairs

    def _fit_shape(self) -> None:
        # Calls are rendered at their most acceptable, so that only the shape can be at fault.
        self._repairs = [repairs.name_results, repairs.nine_character_ids]
        self._prefer([Shape(parts=True)], lambda: not self._score(["U"]))
        self._prefer([self.shape._replace(reasoning_always=True)], lambda: not self._score(["UAU"]))
        self._prefer(
            [self.shape._replace(text_arguments=True)], lambda: "value10" in self.probe("UCTA")
        )
        self._prefer(
            (self.shape._replace(reasoning_key=key) for key in REASONING_KEYS), self._shows_thought
        )
        self._repairs = []

    def _prefer(self, others: Iterable[Shape], works: Callable[[], bool]) -> None:
        """Keeps the present shape unless it fails and one of the others works."""
        present = self.shape
        for self.shape in [present, *others]:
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

    def _shows_thought(self) -> bool:
        text = self.probe("UDT") + self.probe("UR", closed=True)
        return "thought1" in text and not re.search("['\"]thinking", text)  # the parts, printed

    def _score(self, sketches: Iterable[str]) -> int:
        """How much is wrong with the renderings: 0 if every text shows, in its place."""
        return sum(self._faults(letters) for letters in sketches)

    def _faults(self, letters: str) -> int:
        text = self.probe(letters)
        if not text:
            return 100
        messages = sketch(letters)
        expected = re.findall(r"(?:mark|value)\d+", repr(messages))
        # Templates may place a first system prompt, and all of a turn with calls, as they like.
        fixed = [m.content for m in messages[letters[0] == "S" :] if m.content and not m.calls]
        places = [text.rfind(mark) for mark in fixed if mark in text]
        return sum(mark not in text for mark in expected) + (places != sorted(places))
