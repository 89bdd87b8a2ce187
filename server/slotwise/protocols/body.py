"""A request body, from bytes to a checked Struct. Every refusal names its field."""

import json
import re
from itertools import accumulate
from typing import Any, ClassVar, TypeVar, get_type_hints

import msgspec

from slotwise.core.errors import FieldError, RequestError
from slotwise.core.logs import log_once
from slotwise.core.text import well_formed
from slotwise.protocols import limits

T = TypeVar("T")

_LAST_ITEMS = 16
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))
_PROBLEM = re.compile(r"(?P<what>.*?)(?: - at (?:`key` in )?`\$(?P<path>.*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")


class RequestBody(msgspec.Struct, kw_only=True):
    """A field that is given is read, or refused by its name, or logged once as unused."""

    aliases: ClassVar[dict[str, str]] = {}  # other servers' names for fields
    unsupported: ClassVar[dict[str, str]] = {}  # fields that cannot be done without, with advice

    model: str | None = None  # any name is accepted


def decode(body: bytes, shape: type[T]) -> T:
    _check_structure(body)
    try:
        value = msgspec.json.decode(body)
    except ValueError:
        value = _decode_leniently(body)
    if isinstance(value, dict) and issubclass(shape, RequestBody):
        _rename_and_refuse(value, shape)
    result = convert(value, shape)
    _log_unused(value, result)
    return result


def _rename_and_refuse(fields: dict[str, Any], shape: type[RequestBody]) -> None:
    for alias, name in shape.aliases.items():
        if fields.get(name) is None and _has_meaning(fields.get(alias), shape, name):
            fields[name] = fields.pop(alias)
    for name, advice in shape.unsupported.items():
        # OpenAI's search is switched on by an empty object.
        if fields.get(name) or (name == "web_search_options" and fields.get(name) == {}):
            raise unsupported(name, advice)


def _has_meaning(value: Any, shape: type[RequestBody], name: str) -> bool:
    """Other servers say "off" with numbers that a field here has no room for, such as -2."""
    if isinstance(value, int | float):
        try:
            msgspec.convert(value, get_type_hints(shape, include_extras=True)[name], strict=False)
        except msgspec.ValidationError:
            return False
    return value not in (None, "", [], {})


def _log_unused(given: Any, read: Any, at: str = "") -> None:
    if isinstance(read, list):  # a history may be long, and its start was seen in earlier turns
        for given_item, item in zip(given[-_LAST_ITEMS:], read[-_LAST_ITEMS:], strict=True):
            _log_unused(given_item, item, at)
    elif isinstance(read, msgspec.Struct):
        for name, value in given.items():
            if name in read.__struct_fields__:
                _log_unused(value, getattr(read, name), f"{at}{name}.")
            elif value not in (None, []):
                log_once("the request field %r has no effect here", at + name)


def convert(value: Any, shape: type[T], at: str = "") -> T:
    """Check a decoded value that lies at the path `at`. 40.0 passes for 40, and 1 for true."""
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        raise _refusal(str(error), at) from None


def missing(param: str) -> RequestError:
    """The refusal of a body that lacks a field, where its Struct cannot require it."""
    return FieldError(param, "this field is required")


def unsupported(param: str, advice: str) -> RequestError:
    return FieldError(param, f"not supported here; {advice}")


def _refusal(problem: str, at: str) -> RequestError:
    parts = _PROBLEM.fullmatch(problem)
    assert parts is not None
    what, path = parts["what"][:200], at + (parts["path"] or "")
    if absent := _MISSING.fullmatch(what):
        return missing(f"{path}.{absent[1]}".removeprefix("."))
    param = path.removeprefix(".") or None
    what = what.replace("`", "").replace(" | null", "").replace(" | ", " or ")
    return RequestError(f"{param or 'request body'}: {what[0].lower()}{what[1:]}", param=param)


def _check_structure(body: bytes) -> None:
    """Count values and levels before decoding, when they still cost nothing."""
    too_many = RequestError(f"request body: over {limits.JSON_VALUES} JSON values", status=413)
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _NOT_STRUCTURE)
    if marks.count(b'"') > 4 * limits.JSON_VALUES:  # a key and a value take four
        raise too_many
    marks = b"".join(marks.split(b'"')[::2])  # those outside strings
    # Each comma and each opening bracket is one value. A body may hold nothing but closing ones.
    closing = min(marks.count(b"]") + marks.count(b"}"), len(marks) // 2)
    if len(marks) - closing > limits.JSON_VALUES:
        raise too_many
    depths = accumulate(map(_DEPTH_CHANGE.__getitem__, marks.replace(b",", b"")))
    if max(depths, default=0) > limits.NESTING:
        raise RequestError(f"request body: nested deeper than {limits.NESTING} levels")


def _decode_leniently(body: bytes) -> Any:
    """Take what clients send by accident: half a surrogate pair, broken UTF-8, a BOM."""
    try:
        value = json.loads(body.decode("utf-8-sig", "replace"), strict=False)
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        return msgspec.json.decode(well_formed(text))
    except ValueError as error:
        raise RequestError(f"request body: not valid JSON ({error})") from None
