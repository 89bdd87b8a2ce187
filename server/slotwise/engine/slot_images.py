"""The images in a saved slot. Their files are the content, so the slot outlives its projector."""

import hashlib
from bisect import bisect_right

from msgspec.structs import replace

from slotwise.cache.conversation import Conversation
from slotwise.cache.records import Damaged
from slotwise.cache.slot_file import SlotHeader
from slotwise.core import pixels
from slotwise.core.image_tokens import edge
from slotwise.core.images import Image, PromptImage
from slotwise.engine.images import ImageEncoder


def whole(held: Conversation) -> Conversation:
    """Without an image that its request left in the middle of, or never reached."""
    images = tuple(image for image in held.images if image.end <= len(held.tokens))
    if len(images) == len(held.images):
        return held
    return replace(held, tokens=held.tokens[: held.images[len(images)].start], images=images)


def fit(
    header: SlotHeader, encoder: ImageEncoder | None
) -> tuple[SlotHeader, tuple[PromptImage, ...]]:
    """The header with the tokens that this projector gives its images. It blocks."""
    if encoder is None:
        raise Damaged("it holds images, and the server was started without --mmproj")
    tokens: list[int] = []
    images, taken = [], 0
    for saved in header.images:
        if not taken <= saved.start < saved.end <= len(header.tokens):
            raise Damaged("its images are out of order")
        tokens += _text(header.tokens[taken : saved.start])
        images.append(_image(saved.data, encoder).append_to(tokens))
        taken = saved.end
    tokens += _text(header.tokens[taken:])

    def moved(offset: int) -> int:
        before = bisect_right(header.images, offset, key=lambda it: it.end) - 1
        shift = images[before].end - header.images[before].end if before >= 0 else 0
        return edge(tokens, max(0, min(offset + shift, len(tokens))))

    checkpoints = {moved(at): pinned for at, pinned in header.checkpoints.items() if moved(at)}
    identity = header.identity if tokens == header.tokens else ""  # or its cells are of no use
    fitted = replace(header, identity=identity, tokens=tokens, checkpoints=checkpoints)
    return replace(fitted, opening=moved(header.opening)), tuple(images)


def _text(tokens: list[int]) -> list[int]:
    if min(tokens, default=0) < 0:
        raise Damaged("it lacks the file of an image")
    return tokens


def _image(data: bytes, encoder: ImageEncoder) -> Image:
    try:
        return Image(data, hashlib.sha256(data).digest(), encoder.shape(pixels.size(data)))
    except pixels.BadImage as error:
        raise Damaged(f"one of its images cannot be used: {error}") from None
