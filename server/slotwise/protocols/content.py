"""A history's parts as text, or as media for a model that sees.

Nothing here refuses a part. Agents keep a refused message, so every later turn would fail too.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from slotwise.core.images import Media, MediaKind
from slotwise.core.logs import log_once
from slotwise.core.messages import Json, Parts
from slotwise.protocols.fields import first_given

_MEDIA: tuple[MediaKind, ...] = ("image", "audio", "video")
_SOURCE_FIELDS = ("image_url", "source", "image", "url", "data", "base64")
# Fields that mean something only to the server that wrote them.
_OPAQUE = re.compile(r"encrypted_\w+|signature|fingerprint|cache_control|file_data")
_CIPHERTEXT = "gAAAAA"  # how OpenAI's encrypted values start
_ENVELOPE = ("type", "id", "call_id", "tool_use_id", "caller", "agent")


def join(parts: Iterable[str]) -> str:
    texts = list(parts)
    return Parts(*texts) if len(texts) > 1 or _has_media(texts) else "".join(texts)


def prefixed(prefix: str, text: str) -> str:
    """Plain concatenation would turn the text's media into their notes."""
    if isinstance(text, Parts) and _has_media(text.parts):
        first, *rest = text.parts
        return (
            Parts(prefix, first, *rest)
            if isinstance(first, Media)
            else Parts(prefix + first, *rest)
        )
    return prefix + text


def _has_media(parts: Iterable[str]) -> bool:
    return any(isinstance(part, Media) for part in parts)


def parts_text(given: str | Sequence[str | Json] | None, at: str) -> str:
    """The content of a message or a result, in either of OpenAI's APIs."""
    if isinstance(given, str):
        return given
    return join(_part_text(part, at, index) for index, part in enumerate(given or ()))


def _part_text(part: str | Json, at: str, index: int) -> str:
    if isinstance(part, str):
        return part
    if (text := first_given(part.get("text"), part.get("refusal"))) is not None:
        return json_text(text)
    # Between agents that one client runs, this field is plain text.
    if (text := part.get("encrypted_content")) and not str(text).startswith(_CIPHERTEXT):
        return json_text(text)
    type = str(part.get("type") or "text")
    if any(word in type for word in (*_MEDIA, "file", "document", "screenshot")):
        return media(part, f"{at}[{index}]")
    return "" if type.endswith("text") else as_data(part)


def media(part: Json, at: str) -> Media:
    """Clients use each API's shape of an image in the others too, and pass on MCP's as it is."""
    source: Any = part
    while isinstance(source, dict):
        source = next(filter(None, map(source.get, _SOURCE_FIELDS)), None)
    return Media(_kind(str(part["type"])), source.strip() if isinstance(source, str) else "", at)


def media_note(part_type: str) -> str:
    """What any model reads in place of a file, or of media in the middle of other data."""
    omitted = Media(_kind(part_type))
    omitted.log_omission()
    return str(omitted)


def _kind(part_type: str) -> MediaKind:
    if "screenshot" in part_type:
        return "image"
    return next((kind for kind in _MEDIA if kind in part_type), "file")


def json_text(value: Any) -> str:
    """Arguments and results are JSON text in some APIs, and the value itself in others."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def readable_fields(item: Json) -> Json:
    """What a model can use of an item or block whose type has no reader here."""
    log_once("history items of type %r are shown to the model as plain data", str(item.get("type")))
    fields: Json = _readable({key: value for key, value in item.items() if key not in _ENVELOPE})
    return fields


def as_data(item: Json) -> str:
    """Such an item as text. Empty if it holds nothing readable."""
    fields = readable_fields(item)
    return f"[{item.get('type')}] {json_text(fields)}" if fields else ""


def _readable(value: Any) -> Any:
    match value:
        case {"type": "base64"}:
            return media_note(str(value.get("media_type")))
        case str() if encoded := re.match(r"data:([\w/.+-]*);base64,", value):
            return media_note(encoded[1])
        case dict():
            return {
                key: _readable(field)
                for key, field in value.items()
                if field is not None and not _OPAQUE.fullmatch(key)
            }
        case list():
            return [_readable(each) for each in value]
    return value
