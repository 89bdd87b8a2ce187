"""Whether llguidance can enforce a grammar or a schema, and if not, which part is at fault."""

import contextlib
import functools
import graphlib
import re
import time
from decimal import Decimal
from typing import Any

from llguidance import LLMatcher

from slotwise.chat.grammars.lark import BYTES, DEEPEST, LIMITS, json_value
from slotwise.chat.grammars.schemas import Schema, children, descendants, keyword, target
from slotwise.core.errors import FieldError
from slotwise.core.messages import Json

PATIENCE = 1  # CPU seconds in which to find the part at fault, as each try is a compilation

_TOO_DEEP = "it is nested too deeply"
_LONGEST_PATH = 16
# Beyond these, compiling takes half a minute and more.
_MOST_PATTERNS = 600
_LARGEST_STEP = 5_000_000


def fault(grammar: str, prefix: str = "") -> str:
    """Why nothing that starts with `prefix` can follow the grammar. Empty if something can."""
    return (_few_faults if len(grammar) + len(prefix) > 2000 else _many_faults)(grammar, prefix)


def input_fault(grammar: str) -> str:
    """The same for a client's own Lark text."""
    if sum(map(grammar.count, ":([{")) > DEEPEST:
        return f"it has more than {DEEPEST} rules and brackets"
    return fault(grammar)


def _fault(grammar: str, prefix: str) -> str:
    matcher = LLMatcher(BYTES, grammar, log_level=0, limits=LIMITS)
    if matcher.consume_tokens(list(prefix.encode(errors="replace"))):
        matcher.compute_bitmask()
    if matcher.is_error():
        return _cause(matcher.get_error())
    return "nothing fits it" if matcher.is_stopped() and not matcher.is_accepting() else ""


# An agent sends the same tools with every request.
_many_faults = functools.lru_cache(4096)(_fault)
_few_faults = functools.lru_cache(32)(_fault)


def _cause(error: str) -> str:
    """Drops the position and the excerpt, which speak of a grammar that the client never saw."""
    error = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", error)
    return " ".join(re.split(r"\n +\d+ \||\.? Enable '", error)[0].split())[:300]


def check(schema: Schema, param: str) -> None:
    """Refuses a schema that cannot be enforced."""
    if cause := schema_fault(schema.root):
        path = [] if cause == _TOO_DEEP else _locate(schema, cause)
        place = f"at {'.'.join(path)}" if path else "as a whole"
        raise FieldError(param, f"the schema cannot be enforced {place}: {cause}")


def schema_fault(schema: Json) -> str:
    """Why llguidance cannot enforce a schema. Empty if it can."""
    with contextlib.suppress(RecursionError):
        if _depth(schema) <= DEEPEST:
            costly = filter(None, map(_too_costly, descendants(schema)))
            return next(costly, "") or fault(f"start: {json_value(schema)}")
    return _TOO_DEEP


def _locate(schema: Schema, cause: str) -> list[str]:
    """The path to the innermost part that fails for the same cause."""
    deadline = time.thread_time() + PATIENCE
    path: list[str] = []
    waiting = _suspects(schema.root)
    with contextlib.suppress(RecursionError):
        while waiting and len(path) < _LONGEST_PATH and time.thread_time() < deadline:
            step, child = waiting.pop(0)
            if isinstance(child, dict) and schema_fault(schema.standalone(child)) == cause:
                path.append(step)
                waiting = _suspects(child)
    return path


def _suspects(node: Json) -> list[tuple[str, Any]]:
    """Definitions come first, or the search would end at a reference to the faulty one."""
    return sorted(children(node), key=lambda each: not each[0].startswith(("$defs", "definitions")))


def _too_costly(node: Json) -> str:
    """Work that llguidance's limits do not count, and on which a small schema can spend minutes.

    It compares the patterns of an object in pairs, and tries each remainder of a number.
    """
    if len(keyword(node, "patternProperties", dict)) > _MOST_PATTERNS:
        return f"patternProperties has more than {_MOST_PATTERNS} patterns"
    if type(step := node.get("multipleOf")) in (int, float):
        digits = Decimal(str(step).removesuffix(".0")).as_tuple().digits
        if Decimal((0, digits, 0)) > _LARGEST_STEP and sum(digits) > 1:  # a power of ten is quick
            return f"multipleOf's digits make a number over {_LARGEST_STEP}"
    return ""


def _depth(root: Json) -> int:
    """No path through a schema and its references is longer than this."""
    inside: dict[int, list[int]] = {}
    nodes: list[Any] = [root]
    traceable = True
    for node in nodes:
        values = node.values() if isinstance(node, dict) else node
        inner = [each for each in values if isinstance(each, dict | list)]
        nodes += inner
        if reference := keyword(node, "$ref", str):
            inner.append(target(root, reference))
        traceable &= None not in inner and (node is root or not keyword(node, "$id", str))
        if inner:
            inside[id(node)] = list(map(id, inner))
    if traceable and len(inside) > DEEPEST:
        with contextlib.suppress(graphlib.CycleError):
            depths: dict[int, int] = {}
            for key in graphlib.TopologicalSorter(inside).static_order():
                depths[key] = 1 + max((depths[each] for each in inside.get(key, ())), default=0)
            return depths[id(root)]
    return len(inside)
