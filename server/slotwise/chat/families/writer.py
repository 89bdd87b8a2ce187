"""Writes calls as a model of a given format would, for templates that cannot."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from slotwise.chat.families.frames import GEMMA_QUOTE, Calls, Frame, Hole, Tags
from slotwise.chat.templates.shapes import arguments_of
from slotwise.core.messages import Json, ToolCall


def write_calls(style: Calls, calls: Sequence[ToolCall]) -> str:
    if style.between is None and len(calls) > 1:
        return "\n".join(write_calls(style, [call]) for call in calls)
    written = []
    for place, call in enumerate(calls):
        arguments = _arguments(style, arguments_of(call))
        holes = {Hole.NAME: call.name, Hole.WORD: str(place), Hole.ARGUMENTS: arguments}
        written.append(_fill(style.frames[0], holes))
    return _fill(style.before, {}) + (style.between or "").join(written) + style.after


def _fill(frame: Frame, holes: Mapping[Hole, str]) -> str:
    parts = (part[0] if isinstance(part, tuple) else part for part in frame)
    return "".join(holes.get(part, "") if isinstance(part, Hole) else part for part in parts)


def _arguments(style: Calls, arguments: Json) -> str:
    if isinstance(style.syntax, Tags):
        return "".join(_tagged(style.syntax, *item) for item in arguments.items())
    if style.syntax == "python":
        return f"({', '.join(f'{key}={_python(value)}' for key, value in arguments.items())})"
    return _gemma(arguments) if style.syntax == "gemma" else plain_json(arguments)


def _tagged(tags: Tags, key: str, value: Any) -> str:
    is_text = isinstance(value, str)
    middle = _fill(tags.middle, {Hole.KIND: tags.string_kind if is_text else "false"})
    text = value if is_text else plain_json(value)
    return f"{tags.open}{key}{middle}{tags.pad}{text}{tags.pad}{tags.close}"


def _python(value: Any) -> str:
    return plain_json(value) if isinstance(value, str) else repr(value)


def _gemma(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}" if isinstance(value, str) else plain_json(value)


def plain_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
