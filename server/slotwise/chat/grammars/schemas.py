"""Reading JSON Schemas as clients send them: any value may stand anywhere."""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from slotwise.core.messages import TYPE_NAMES, Json

MOST_PARTS = 64  # that one schema is taken to be made of, through references and combinators

_NAMED = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_COMBINATORS = ("anyOf", "oneOf", "allOf")
_NESTED = (
    *(*_COMBINATORS, "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "contains", "additionalProperties"),
)
_SAY_NOTHING = (("uniqueItems", False), ("propertyNames", {"type": "string"}))
# Any other format is a note for readers, such as "int32", and no value can fail it.
_FORMATS = (
    *("date-time", "date", "time", "duration", "email", "idn-email", "hostname", "idn-hostname"),
    *("ipv4", "ipv6", "uri", "uri-reference", "iri", "iri-reference", "uri-template", "uuid"),
    *("json-pointer", "relative-json-pointer", "regex"),
)


def keyword(node: Any, name: str, kind: type) -> Any:
    """A keyword's value, or an empty one if it is absent or of the wrong kind."""
    value = node.get(name) if isinstance(node, dict) else None
    return value if isinstance(value, kind) else kind()


def own_types(node: Json) -> list[str]:
    named = keyword(node, "type", list) or [node.get("type")]
    return [name for name in named if name in ("integer", *TYPE_NAMES.values())]


def constants(node: Json) -> list[Any]:
    return [node["const"]] if "const" in node else list(keyword(node, "enum", list))


def children(node: Any) -> Iterator[tuple[str, Any]]:
    """The schemas directly inside one, each with its path."""
    for name in _NAMED:
        yield from ((f"{name}.{key}", child) for key, child in keyword(node, name, dict).items())
    for name in _NESTED:
        yield from ((f"{name}[{at}]", child) for at, child in enumerate(keyword(node, name, list)))
        if child := keyword(node, name, dict):
            yield name, child


def descendants(node: Any) -> Iterator[Json]:
    waiting = [node]
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            yield node
            waiting += [child for _, child in children(node)]


def rewritten(node: Any, change: Callable[[Json], Json]) -> Any:
    """A copy with every schema in it changed, the inner ones first."""
    if isinstance(node, list):
        return [rewritten(child, change) for child in node]
    if not isinstance(node, dict):
        return node
    inner = {name: rewritten(node[name], change) for name in _NESTED if name in node}
    for name in _NAMED:
        if named := keyword(node, name, dict):
            inner[name] = {key: rewritten(child, change) for key, child in named.items()}
    return change(node | inner)


def _simplified(node: Json) -> Json:
    """The same schema without what says nothing, since llguidance refuses what it does not know."""
    node = {name: value for name, value in node.items() if (name, value) not in _SAY_NOTHING}
    if node.get("format") not in _FORMATS:
        node.pop("format", None)
    if isinstance(node.get("anyOf"), list):
        node["anyOf"] = [each for each in node["anyOf"] if each != {"not": {}}]
    return node


def target(node: Any, reference: Any) -> Any:
    """What a JSON pointer points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = {str(at): child for at, child in enumerate(node)}
        node = keyword(node, step.replace("~1", "/").replace("~0", "~"), object)
    return node if isinstance(node, dict | bool) else None


class Schema:
    """A whole schema, which gives meaning to the references in its parts."""

    def __init__(self, root: Any) -> None:
        try:
            self.root: Json = rewritten(root, _simplified) if isinstance(root, dict) else {}
        except RecursionError:
            self.root = root

    def target(self, reference: Any) -> Any:
        return target(self.root, reference)

    def parts(self, node: Any, through: tuple[str, ...] = _COMBINATORS) -> list[Json]:
        """A schema and those that it is made of."""
        found = [node] if isinstance(node, dict) else []
        for part in found:
            inner = [each for name in through for each in keyword(part, name, list)]
            for each in (self.target(part.get("$ref")), *inner):
                if isinstance(each, dict) and len(found) < MOST_PARTS:
                    found.append(each)
        return found

    def types(self, node: Any) -> frozenset[str]:
        """The types that a schema names, with integers as numbers."""
        names = set()
        for part in self.parts(node):
            names |= set(own_types(part) or (TYPE_NAMES[type(each)] for each in constants(part)))
            if part.get("nullable") is True:
                names.add("null")
        return frozenset("number" if name == "integer" else name for name in names)

    def properties(self, node: Any) -> Json:
        """Every property that an object of this schema may have."""
        found: dict[str, list[Any]] = {}
        for part in self.parts(node):
            for name, child in keyword(part, "properties", dict).items():
                found.setdefault(name, []).append(child)
        return {name: it[0] if len(it) == 1 else {"anyOf": it} for name, it in found.items()}

    def property_types(self) -> dict[str, frozenset[str]]:
        return {name: self.types(node) for name, node in self.properties(self.root).items()}

    def required(self, node: Any) -> list[str]:
        lists = (keyword(part, "required", list) for part in self.parts(node, ("allOf",)))
        return list(dict.fromkeys(n for names in lists for n in names if isinstance(n, str)))

    def standalone(self, node: Json) -> Json:
        """A part, with just the definitions that it needs."""
        names: dict[str, str] = {}
        waiting: list[str] = []

        def renamed(part: Json) -> Json:
            part = {k: v for k, v in part.items() if k not in ("$defs", "definitions", "$id")}
            if self.target(reference := part.get("$ref")) is None:
                return part
            if reference not in names:
                names[str(reference)] = str(len(names))
                waiting.append(str(reference))
            return part | {"$ref": f"#/$defs/{names[str(reference)]}"}

        whole: Json = rewritten(node, renamed)
        whole["$defs"] = {names[each]: rewritten(self.target(each), renamed) for each in waiting}
        return whole
