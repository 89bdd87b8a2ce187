"""Keeps a client's text from being read as markup, by the template or by the tokenizer.

Before rendering, a guard goes behind every character of that text which could begin a marker. In
what the template returns, a marker with a guard in it is therefore quoted text, and one without is
the template's own. That holds even where the template cuts the text up or joins it anew.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from typing import Any

from msgspec.structs import replace

from slotwise.core.errors import RequestError
from slotwise.core.messages import ChatRequest, Message, Tool, ToolCall

# Printable, so that it passes through repr and JSON, and without case. Doubled, it is itself.
GUARD = "\N{YI RADICAL KE}"
_SIGN = re.compile(r"[^\w\s]")


class Quoter:
    def __init__(self, markers: Iterable[str], switches: Iterable[str] = ()) -> None:
        """`switches` are tags that the template looks for in what the system and the user say."""
        signs = {marker: sign[0] for marker in markers if (sign := _SIGN.search(marker[:-1]))}
        # Templates look for `</think>` whether or not it is a token.
        self._openers = sorted({"<", *signs.values()} - {GUARD})
        self._marker = re.compile(f"(?=({any_of(signs, between=f'{GUARD}?')}))")
        self._switches = {self.text(tag): tag for tag in switches if not self._marker.search(tag)}

    def text(self, text: str) -> str:
        text = text.replace(GUARD, 2 * GUARD)
        for opener in self._openers:
            text = text.replace(opener, opener + GUARD)
        return text

    def value(self, value: Any) -> Any:
        """A copy of a JSON value, with every string and key quoted."""
        if isinstance(value, str):
            return self._name(value)
        if isinstance(value, dict):
            return {self._name(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        return value

    def _name(self, text: str) -> str:
        """Some templates make a tag of each key, so that `think` would become a marker too."""
        text = self.text(text)
        for bracket in ("<", "</"):
            if (found := self._marker.match(f"{bracket}{text[:128]}>")) and GUARD not in found[1]:
                at = max(0, len(found[1]) - len(bracket) - 1)
                text = text[:at] + GUARD + text[at:]
        return text

    def request(self, request: ChatRequest) -> ChatRequest:
        """The request, with all that can reach a template quoted."""
        asked = request.thinking
        effort, default = self.value(asked.effort), self.value(asked.default_effort)
        try:
            return replace(
                request,
                messages=tuple(map(self._message, request.messages)),
                tools=tuple(map(self._tool, request.tools)),
                thinking=replace(asked, effort=effort, default_effort=default),
                template_kwargs={k: self.value(v) for k, v in request.template_kwargs.items()},
            )
        except RecursionError:
            raise RequestError("tools or chat_template_kwargs are nested too deeply") from None

    def _message(self, message: Message) -> Message:
        content = self.text(message.content)
        if message.role in ("system", "user") and GUARD in content:
            for quoted, switch in self._switches.items():
                content = content.replace(quoted, switch)
        return Message(
            message.role,
            content,
            self.text(message.reasoning),
            tuple(map(self._call, message.calls)),
            self.value(message.call_id),
            self.value(message.name),
        )

    def _tool(self, tool: Tool) -> Tool:
        return replace(
            tool,
            name=self._name(tool.name),
            description=self.text(tool.description),
            parameters=self.value(tool.parameters),
        )

    def _call(self, call: ToolCall) -> ToolCall:
        # The text itself cannot be quoted: a bracket may be syntax, and a marker may be escaped.
        try:
            plain = json.loads(call.arguments.strip())
            quoted = self.value(plain)
            # A repeated key hides a value that the text still holds.
            same = quoted == plain and not self._marker.search(call.arguments)
            text = call.arguments if same else json.dumps(quoted, ensure_ascii=False)
        except ValueError:
            text = self.text(call.arguments)
        except RecursionError:  # with a guard in front, nothing reads it as JSON later
            text = GUARD + self.text(call.arguments)
        return ToolCall(self.text(call.id), self._name(call.name), text)

    def pieces(self, rendered: str) -> Iterator[str]:
        """The plain text, cut so that no piece holds the whole of a quoted marker."""
        markers = self._marker.finditer(rendered) if GUARD in rendered else ()
        cuts = sorted({found.start() + _seam(found[1]) for found in markers if GUARD in found[1]})
        return (unquote(rendered[start:end]) for start, end in pairwise([0, *cuts, None]))


def unquote(rendered: str) -> str:
    return GUARD.join(part.replace(GUARD, "") for part in rendered.split(2 * GUARD))


def _seam(quoted: str) -> int:
    """Where to cut a marker: behind its last word, where tokenizers part ordinary text too."""
    word = re.search(r"\w\W+$", quoted)
    return word.start() + 1 if word else 1


def any_of(texts: Iterable[str], between: str = "") -> str:
    """A pattern for the shortest match among `texts`: a trie, since there may be thousands.

    `between` is a pattern for what may lie between two characters.
    """
    branches = []
    for first, group in groupby(sorted(set(texts)), key=lambda text: text[0]):
        rests = [text[1:] for text in group]
        branches.append(re.escape(first) + (rests[0] and between + any_of(rests, between)))
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"
