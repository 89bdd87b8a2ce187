"""Whether llguidance can enforce a grammar or a schema, and if not, which part is at fault.

It is tried in a sandbox. The worker compiles only what has passed, so its time is bounded too.
"""

import contextlib
import graphlib
import math
import re
import threading
from decimal import Decimal
from typing import Any

from cachetools import TLRUCache, cached

from slotwise.chat.grammars.lark import DEEPEST, json_value
from slotwise.chat.grammars.lookahead import TOO_LONG, Lookahead
from slotwise.chat.grammars.schemas import Schema, children, descendants, keyword, target
from slotwise.core import effort, sandbox
from slotwise.core.errors import FieldError
from slotwise.core.messages import Json

# In CPU seconds. Large input is given more, so that only work out of all proportion is refused.
TRIAL_SECONDS = 2.0  # for one compilation
_CHARACTERS_A_SECOND = 500_000
REQUEST_SECONDS = 5.0  # for all the grammars of a request
_SECONDS_A_TOOL = 0.02
PATIENCE = 1  # for finding the part at fault, as each try is a compilation

_TOO_DEEP = "it is nested too deeply"
_TOO_COSTLY = "it takes too much time or memory to compile"
_COSTLY_SECONDS = 60  # for which that is remembered
_LONGEST_PATH = 16
# Beyond these, compiling takes half a minute and more.
_MOST_PATTERNS = 600
_LARGEST_STEP = 5_000_000


def in_time(n_tools: int = 0) -> contextlib.AbstractContextManager[None]:
    """One limit for all the trials of a request."""
    seconds = REQUEST_SECONDS + n_tools * _SECONDS_A_TOOL
    reason = f"the request's schemas and grammars take over {seconds:.0f} seconds to compile"
    return effort.limited(seconds, reason)


def warm_up() -> None:
    """Starts a sandbox, so that no request waits for that."""
    _fault("start: %json {}", "")


def fault(grammar: str, prefix: str = "") -> str:
    """Why nothing that starts with `prefix` can follow the grammar. Empty if something can."""
    effort.check()
    return (_few_faults if len(grammar) + len(prefix) > 2000 else _many_faults)(grammar, prefix)


def input_fault(grammar: str) -> str:
    """The same for a client's own Lark text."""
    if sum(map(grammar.count, ":([{")) > DEEPEST:
        return f"it has more than {DEEPEST} rules and brackets"
    return fault(grammar)


def _fault(grammar: str, prefix: str) -> str:
    seconds = TRIAL_SECONDS + len(grammar) / _CHARACTERS_A_SECOND
    try:
        return sandbox.call(seconds, _try, grammar, prefix)
    except sandbox.Exhausted:
        return _TOO_COSTLY


def _try(grammar: str, prefix: str) -> str:
    lookahead = Lookahead(grammar)
    if not lookahead.follow(prefix.encode(errors="replace")):
        return TOO_LONG
    if (matcher := lookahead.matcher).is_error():
        return _cause(matcher.get_error())
    return "nothing fits it" if matcher.is_stopped() and not matcher.is_accepting() else ""


def _expiry(_key: object, cause: str, now: float) -> float:
    """A sandbox that the system killed looks like one that ran out, so it gets another try."""
    return now + _COSTLY_SECONDS if cause == _TOO_COSTLY else math.inf


# An agent sends the same tools with every request.
_many_faults = cached(TLRUCache(4096, _expiry), lock=threading.Lock())(_fault)
_few_faults = cached(TLRUCache(32, _expiry), lock=threading.Lock())(_fault)


def _cause(error: str) -> str:
    """Drops the position and the excerpt, which speak of a grammar that the client never saw."""
    error = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", error)
    return " ".join(re.split(r"\n +\d+ \||\.? Enable '", error)[0].split())[:300]


def check(schema: Schema, param: str) -> None:
    """Refuses a schema that cannot be enforced."""
    if cause := schema_fault(schema.root):
        path = [] if cause in (_TOO_DEEP, _TOO_COSTLY) else _locate(schema, cause)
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
    deadline = effort.spent() + PATIENCE
    path: list[str] = []
    waiting = _suspects(schema.root)
    with contextlib.suppress(RecursionError):
        while waiting and len(path) < _LONGEST_PATH and effort.spent() < deadline:
            step, child = waiting.pop(0)
            if isinstance(child, dict) and schema_fault(schema.standalone(child)) == cause:
                path.append(step)
                waiting = _suspects(child)
    return path


def _suspects(node: Json) -> list[tuple[str, Any]]:
    """Definitions come first, or the search would end at a reference to the faulty one."""
    return sorted(children(node), key=lambda each: not each[0].startswith(("$defs", "definitions")))


def _too_costly(node: Json) -> str:
    """What is known to run out of time, so that it can be named, and at once.

    llguidance compares the patterns of an object in pairs, and tries each remainder of a number.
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
