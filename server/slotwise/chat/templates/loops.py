"""Rewrites a template's searches, so that they skip the rounds in which nothing would happen.

For each message, many templates look through all the others, which takes seconds once an agent has
made a thousand calls. A loop is changed only where its shape proves that the text stays the same.
"""

from collections.abc import Callable, Iterator
from typing import Any

from jinja2 import Environment, Template, nodes
from jinja2.visitor import NodeTransformer

SEARCHES = "slotwise_searches"  # the variable that a rewritten template needs
FEW = 16  # items, which are looked through faster than they are indexed

_INDEX = "slotwise_index"
_LOOP_INDEX = nodes.Getattr(nodes.Name("loop", "load"), "index0", "load")
_CHANGERS = {
    *("append", "extend", "insert", "remove", "pop", "popitem", "clear"),
    *("update", "setdefault", "sort", "reverse"),
}


class Shortcuts(NodeTransformer):
    """Visit a tree once, and render it with a new `Searches(shortcuts.tests)` each time."""

    def __init__(self, tree: nodes.Template, environment: Environment) -> None:
        self._environment = environment
        # What is found in a list can be remembered only if nothing in it can change.
        self.is_constant = not any(it.attr in _CHANGERS for it in tree.find_all(nodes.Getattr))
        made = (it for it in tree.find_all(nodes.Assign) if "namespace" in _names(it.node))
        self._namespaces = {name for it in made for name in _names(it.target)}
        self.tests: list[Template] = []  # each prints a 1 or a 0 for each of its `items`

    def visit_For(self, loop: nodes.For) -> nodes.Node:
        self.generic_visit(loop)
        if loop.else_ or loop.test or loop.recursive or len(loop.body) != 1:
            return loop
        if isinstance(loop.target, nodes.Name) and isinstance(branch := loop.body[0], nodes.If):
            item = loop.target.name
            _stop_once_settled(branch, item)
            if self.is_constant and _is_history(loop.iter):
                _visit_holders(loop, item, self._namespaces)
                self._visit_last_match(loop, branch, item)
        return loop

    def _visit_last_match(self, loop: nodes.For, branch: nodes.If, item: str) -> None:
        """A loop that only notes that, or where, an item passes a test needs only the last one."""
        notes = [each for each in branch.body if _is_note(each)]
        if branch.elif_ or branch.else_ or notes != branch.body:
            return
        test: nodes.Expr = nodes.Const(True)
        bounds = []
        for term in _terms(branch.test):
            match term:
                case nodes.Compare(
                    expr=left, ops=[nodes.Operand(op="lt", expr=nodes.Name() as bound)]
                ) if left == _LOOP_INDEX and bound.name not in (item, "loop"):
                    bounds.append(bound)
                case _ if _is_pure(term) and _names(term) == {item}:
                    test = nodes.And(test, term)
                case _:
                    return
        match loop.iter:
            case nodes.Getitem(node=items, arg=nodes.Slice(start=start, stop=None, step=None)):
                pass
            case items:
                start = None
        mark = nodes.Output([nodes.CondExpr(test, nodes.Const(1), nodes.Const(0))])
        marking = nodes.For(loop.target, nodes.Name("items", "load"), [mark], [], None, False)
        tree = nodes.Template([marking]).set_lineno(1).set_environment(self._environment)
        self.tests.append(self._environment.from_string(tree))  # type: ignore[arg-type]
        number = nodes.Const(len(self.tests) - 1)
        loop.iter = _search("last_match", number, items, start or nodes.Const(0), *bounds)
        loop.target, loop.body = nodes.Name(_INDEX, "store"), notes
        for note in loop.find_all(nodes.Assign):
            if note.node == _LOOP_INDEX:
                note.node = nodes.Name(_INDEX, "load")


def _stop_once_settled(branch: nodes.If, item: str) -> None:
    """If a round does nothing, for a reason that is not its item, so will all the later ones."""
    if _is_pure(branch.test) and not _names(branch.test) & {item, "loop"}:
        if not branch.body:
            branch.body = [nodes.Break()]
        elif not (branch.elif_ or branch.else_):
            branch.else_ = [nodes.Break()]


def _visit_holders(loop: nodes.For, item: str, namespaces: set[str]) -> None:
    """A loop that acts only where part of an item equals a key needs only the items holding it."""
    changed = {each.name for each in loop.find_all(nodes.NSRef)}
    if any(isinstance(call.node, nodes.Name) for call in loop.find_all(nodes.Call)):
        changed |= namespaces  # a macro can change any
    if not any("loop" in _names(each) for each in loop.body):
        key = _key(loop.body, {item})
        if key and not _names(key) & changed:
            loop.iter = _search("holders", loop.iter, key)


def _key(body: list[nodes.Node], parts: set[str]) -> nodes.Expr | None:
    """What something inside one of the `parts` must equal, for the body to do anything."""
    match body:
        case [nodes.If(elif_=[], else_=[]) as branch] if _is_pure(branch.test):
            for term in _terms(branch.test):
                match term:
                    case nodes.Compare(expr=left, ops=[nodes.Operand(op="eq", expr=key)]) if (
                        _is_inside(left, parts) and _names(key) and not _names(key) & parts
                    ):
                        return key
            return _key(branch.body, parts)
        case [nodes.For(target=nodes.Name(name=name), else_=[], test=None) as inner] if _is_inside(
            inner.iter, parts
        ):
            return _key(inner.body, parts | {name})
    return None


class Searches:
    """What one rendering has found out about its lists."""

    def __init__(self, tests: list[Template]) -> None:
        self._tests = tests
        self._known: dict[object, tuple[Any, Any]] = {}

    def last_match(self, test: int, items: Any, start: int, *bounds: int) -> list[int]:
        """Its index in `items[start:]`, which is below all `bounds`. Empty if there is none."""
        marks = self._about(items, test, lambda: self._tests[test].render(items=items))
        span = range(len(marks))[start:][: max(min(bounds, default=len(marks)), 0)]
        found = marks.rfind("1", span.start, span.stop)
        return [found - span.start] if found >= 0 else []

    def holders(self, items: Any, key: Any) -> Any:
        def index() -> dict[str, list[Any]]:
            found: dict[str, list[Any]] = {}
            for item in items:
                for text in set(_texts(item)):
                    found.setdefault(text, []).append(item)
            return found

        if type(key) is not str or type(items) is not list or len(items) < FEW:
            return items
        return self._about(items, "texts", index).get(key, [])

    def _about(self, items: Any, question: object, answer: Callable[[], Any]) -> Any:
        """One list is remembered for each question. It is kept, so that `is` cannot err."""
        known = self._known.get(question)
        if not (known and known[0] is items and type(items) is list):
            known = self._known[question] = items, answer()
        return known[1]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)


def _search(method: str, *arguments: nodes.Node) -> nodes.Expr:
    function = nodes.Getattr(nodes.Name(SEARCHES, "load"), method, "load")
    return nodes.Call(function, list(arguments), [], None, None)


def _terms(test: nodes.Node) -> list[Any]:
    return _terms(test.left) + _terms(test.right) if isinstance(test, nodes.And) else [test]


def _names(node: nodes.Node) -> set[str]:
    return {it.name for it in (node, *node.find_all(nodes.Name)) if isinstance(it, nodes.Name)}


def _is_history(node: nodes.Node) -> bool:
    """Whether it is all of the messages or a slice of them, which are plain data."""
    match node:
        case nodes.Name(name=name) | nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Slice()):
            return name in ("messages", "loop_messages")
    return False


def _is_note(node: nodes.Node) -> bool:
    match node:
        case nodes.Assign(target=nodes.NSRef(), node=value):
            return isinstance(value, nodes.Const) or value == _LOOP_INDEX
    return False


def _is_inside(node: nodes.Node, names: set[str]) -> bool:
    """Whether it is like `name.a["b"]`."""
    match node:
        case nodes.Getattr(node=outer) | nodes.Getitem(node=outer, arg=nodes.Const(value=str())):
            return (
                outer.name in names if isinstance(outer, nodes.Name) else _is_inside(outer, names)
            )
    return False


def _is_pure(node: nodes.Node) -> bool:
    """Whether it only reads. A filter could use up an iterator, and a macro can do anything."""
    match node:
        case nodes.Filter():
            return False
        case nodes.Call(node=called) if getattr(called, "attr", "") != "get":
            return False
    return all(map(_is_pure, node.iter_child_nodes()))
