"""Recordings of agents: JSON Lines, each line one agent's `tools` and `messages`."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import msgspec

from benchmarks.client import Json, RunFailed


@dataclass(frozen=True, eq=False)
class Turn:
    """One request of an agent, and the assistant's message that answered it."""

    name: str  # for errors
    tools: list[Json]
    thinking: bool
    messages: list[Json]
    answer: Json


Recording = list[Turn]


class Function(msgspec.Struct):
    name: str
    arguments: str


class Call(msgspec.Struct, kw_only=True):
    id: str
    type: Literal["function"] = "function"
    function: Function


class Message(msgspec.Struct, omit_defaults=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None


class Signature(msgspec.Struct, kw_only=True):
    name: str
    description: str = ""
    parameters: Json


class Tool(msgspec.Struct):
    type: Literal["function"]
    function: Signature


class Line(msgspec.Struct):
    messages: list[Message]
    tools: list[Tool] = []


@cache
def read(path: Path) -> list[Recording]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise RunFailed(f"cannot read {path} as UTF-8 text: {error}") from error
    return [parse(f"{path}, line {n}", line) for n, line in enumerate(lines, 1) if line.strip()]


def parse(name: str, text: str | bytes) -> Recording:
    try:
        line = msgspec.json.decode(text, type=Line)
        _check(line)
    except (msgspec.DecodeError, ValueError) as error:
        raise RunFailed(f"{name} is not a recording: {error}") from error
    tools, messages = msgspec.to_builtins(line.tools), msgspec.to_builtins(line.messages)
    thinking = any(message.reasoning_content for message in line.messages)
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    return [
        Turn(f"{name}, turn {number}", tools, thinking, messages[:place], messages[place])
        for number, place in enumerate(places, 1)
    ]


def _check(line: Line) -> None:
    roles = [message.role for message in line.messages]
    if "assistant" not in roles or "user" not in roles[: roles.index("assistant")]:
        raise ValueError("it needs a user's message, and an assistant's after that")
    if "system" in roles[1:]:
        raise ValueError("only the first message may be a system message")
    offered = {tool.function.name for tool in line.tools}
    for place, message in enumerate(line.messages):
        if message.content is None and not message.tool_calls:
            raise ValueError(f"messages[{place}] has neither `content` nor `tool_calls`")
        for function in (call.function for call in message.tool_calls or []):
            if function.name not in offered:
                raise ValueError(f"messages[{place}] calls {function.name!r}, which `tools` lacks")
            if arguments(function.arguments) is None:
                raise ValueError(f"messages[{place}] has arguments that are not a JSON object")


def arguments(text: str) -> Json | None:
    try:
        return msgspec.json.decode(text, type=dict)
    except msgspec.DecodeError:
        return None


def calls(message: Json) -> list[tuple[str, Json | None]]:
    """The name and the arguments of each tool call."""
    functions = (call["function"] for call in message.get("tool_calls", []))
    return [(function["name"], arguments(function["arguments"])) for function in functions]
