"""Images in a history. Each passes through the template as a word that no client can guess."""

import secrets
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from slotwise.core.errors import FieldError
from slotwise.core.images import Image, Media
from slotwise.core.messages import ChatRequest, Message, Parts

_SECRET = secrets.token_hex(12)


def has_media(request: ChatRequest) -> bool:
    return any(_media_in(request))


def images_in(request: ChatRequest) -> list[Media]:
    """Those that a model which sees is shown, in order."""
    found = []
    for message, media in _media_in(request):
        if media.kind in ("audio", "video") and message.role != "assistant":
            raise FieldError(media.at, f"{media.kind} is not supported; send text or images")
        if _is_shown(message, media):
            found.append(media)
    return found


def log_omissions(request: ChatRequest) -> None:
    """Media that are still in a request when it is rendered reach the model as their notes."""
    for _, media in _media_in(request):
        media.log_omission()


def with_images(request: ChatRequest, images: Sequence[Image]) -> ChatRequest:
    """`images` has one for each of `images_in`."""
    words = [f"{_SECRET}{index}x" for index in range(len(images))]
    marked = with_markers(request, iter(words).__next__)
    return replace(marked, images=dict(zip(words, images, strict=True)))


def with_markers(request: ChatRequest, marker: Callable[[], str]) -> ChatRequest:
    return replace(request, messages=tuple(_marked(it, marker) for it in request.messages))


def _marked(message: Message, marker: Callable[[], str]) -> Message:
    """Nothing separates an image from its neighbours, so together they become one part."""
    if not isinstance(message.content, Parts):
        return message
    parts: list[str] = []
    follows_image = False
    for part in message.content.parts:
        is_image = isinstance(part, Media) and _is_shown(message, part)
        if is_image:
            part = marker()
        elif isinstance(part, Media):
            part.log_omission()
            part = f"[{part.kind} omitted]"
        if parts and (is_image or follows_image):
            parts[-1] += part
        else:
            parts.append(part)
        follows_image = is_image
    return replace(message, content=Parts(*parts))


def _media_in(request: ChatRequest) -> Iterator[tuple[Message, Media]]:
    for message in request.messages:
        if isinstance(message.content, Parts):
            yield from ((message, it) for it in message.content.parts if isinstance(it, Media))


def _is_shown(message: Message, media: Media) -> bool:
    return media.kind == "image" and message.role != "assistant"
