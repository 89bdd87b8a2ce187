"""A Jinja chat template, run in a sandbox and rendered as llama-server renders it."""

import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import islice
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, meta, nodes, parser, sandbox
from jinja2.runtime import LoopContext
from jinja2.utils import Namespace

from slotwise.chat.tokens.quoting import GUARD, unquote
from slotwise.core.errors import RequestError
from slotwise.core.messages import Json

# CPU seconds for one rendering. Some templates compare every message with every other.
PATIENCE = 20

_DICT_ATTRIBUTES = frozenset(dir(dict))
_ESCAPED = re.compile(f"[^\0-\x7f{GUARD}]+")


class TemplateError(RequestError):
    """The template does not compile, or it refuses a conversation."""


class Template:
    def __init__(self, source: str, *, bos: str = "", eos: str = "") -> None:
        self.source = source
        self.bos = bos
        self.eos = eos
        try:
            tree = _ENVIRONMENT.parse(source)
            self.variables = frozenset(meta.find_undeclared_variables(tree))
            self._compiled = _ENVIRONMENT.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"line {error.lineno}: {error.message}") from error
        except (RecursionError, SyntaxError) as error:
            raise TemplateError("it is nested too deeply") from error

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        """Some templates change their input, so `messages` and `tools` must be spare copies."""
        now = datetime.now()
        context = {
            "datetime": now.strftime("%b %d %Y"),
            "date_string": now.strftime("%d %b %Y"),
            **(variables or {}),
            "messages": list(messages),
            "bos_token": self.bos,
            "eos_token": self.eos,
            "add_generation_prompt": add_generation_prompt,
        }
        if tools:
            context["tools"] = list(tools)
        try:
            return _joined_in_time(self._compiled.generate(context))
        except Exception as error:  # a template is a program, and can raise anything
            cause = unquote(str(error))
            raise TemplateError(f"the chat template failed: {cause}", param="messages") from error


def _joined_in_time(chunks: Iterator[str]) -> str:
    deadline = time.thread_time() + PATIENCE
    parts = []
    while batch := list(islice(chunks, 64)):
        if time.thread_time() > deadline:
            raise jinja2.TemplateError(f"it takes over {PATIENCE} seconds; send fewer messages")
        parts += batch
    return "".join(parts)


class _Sandbox(sandbox.SandboxedEnvironment):
    """Not the immutable sandbox: Kimi's templates append to lists."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Templates spend most of their time on these two, which hold only what they may read.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is Namespace and not attribute.startswith("_"):
            value = getattr(obj, attribute, None)
            if value is not None:
                return value
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in (str, list, dict, LoopContext):  # their internals all start so
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)


class _Generation(ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is only its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML. Models were trained on plain JSON."""
    layout: Json = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    text = json.dumps(value, ensure_ascii=False, default=_plain, **layout)
    return _ESCAPED.sub(lambda run: json.dumps(run[0])[1:-1], text) if ensure_ascii else text


def _plain(value: Iterable[Any]) -> list[Any] | None:
    return None if isinstance(value, jinja2.Undefined) else list(value)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_ENVIRONMENT = _Sandbox(
    trim_blocks=True,
    lstrip_blocks=True,
    extensions=[ext.loopcontrols, _Generation],
    undefined=jinja2.ChainableUndefined,
)
# Jinja's `safe` would make `+` escape the text on its other side as HTML.
_ENVIRONMENT.filters |= {"tojson": _to_json, "from_json": json.loads, "safe": lambda value: value}
_ENVIRONMENT.globals |= {
    "raise_exception": _raise,
    "strftime_now": lambda pattern: datetime.now().strftime(pattern),
}
