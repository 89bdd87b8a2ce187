"""A Jinja chat template, run in a sandbox and rendered as llama-server renders it."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, meta, nodes, parser, sandbox
from jinja2.runtime import LoopContext
from jinja2.utils import Namespace

from slotwise.chat.templates.loops import SEARCHES, Searches, Shortcuts
from slotwise.chat.tokens.quoting import GUARD, unquote
from slotwise.core import effort
from slotwise.core.errors import RequestError
from slotwise.core.messages import Json

PATIENCE = 10  # CPU seconds for one prompt. Some templates compare every message with every other.
LONGEST = 2**26  # characters. Some print the tools or the system prompt again in every turn.

_CHECKED = "in time"  # a filter that no template can spell
_DICT_ATTRIBUTES = frozenset(dir(dict))
_ESCAPED = re.compile(f"[^\0-\x7f{GUARD}]+")


class TemplateError(RequestError):
    """The template does not compile, or it refuses a conversation."""


def in_time() -> AbstractContextManager[None]:
    reason = f"the chat template takes over {PATIENCE} seconds; send fewer messages"
    return effort.limited(PATIENCE, reason, "messages")


class Template:
    def __init__(self, source: str, *, bos: str = "", eos: str = "") -> None:
        self.source = source
        self.bos = bos
        self.eos = eos
        try:
            tree = _ENVIRONMENT.parse(source)
            self.variables = frozenset(meta.find_undeclared_variables(tree))
            self._shortcuts = Shortcuts(tree, _ENVIRONMENT)
            self._shortcuts.visit(tree)
            self._compiled = _compile(tree)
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
            SEARCHES: Searches(self._shortcuts.tests),
        }
        if tools:
            context["tools"] = list(tools)
        try:
            with in_time():
                return self._text(context)
        except effort.GivenUp:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            cause = unquote(str(error))
            raise TemplateError(f"the chat template failed: {cause}", param="messages") from error

    def _text(self, context: Json) -> str:
        try:
            return _joined(self._compiled.generate(context))
        except Exception as error:
            if isinstance(error, effort.GivenUp) or not self._shortcuts.is_constant:
                raise
        # A search may have tried a test where the template itself would not.
        return _joined(self._without_shortcuts.generate(context))

    @cached_property
    def _without_shortcuts(self) -> jinja2.Template:
        return _compile(_ENVIRONMENT.parse(self.source))


def _compile(tree: nodes.Template) -> jinja2.Template:
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, _CHECKED, [], [], None, None)
    tree.set_lineno(1).set_environment(_ENVIRONMENT)
    return _ENVIRONMENT.from_string(tree)


def _joined(chunks: Iterator[str]) -> str:
    parts, length = [], 0
    for chunk in chunks:
        parts.append(chunk)
        length += len(chunk)
        if length > LONGEST:
            reason = f"the chat template writes over {LONGEST} characters; send fewer messages"
            raise effort.GivenUp(reason, param="messages")
    return "".join(parts)


def _checked(items: Any) -> Any:
    """Only a loop or a call can make a template slow, so each starts with a look at the time."""
    effort.check()
    return items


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

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super().call(context, _checked(function), *args, **kwargs)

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
_ENVIRONMENT.filters[_CHECKED] = _checked
_ENVIRONMENT.globals |= {
    "raise_exception": _raise,
    "strftime_now": lambda pattern: datetime.now().strftime(pattern),
}
