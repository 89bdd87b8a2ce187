"""Loads a request's images: read, check the limits, decode, and ask the worker for their shapes."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple, TypeVar, TypeVarTuple, cast

from msgspec.structs import replace
from starlette.requests import ClientDisconnect, Request

from slotwise.chat import media as chat_media
from slotwise.core import pixels
from slotwise.core.errors import FieldError, RequestError
from slotwise.core.images import Image, ImageShape, Media, Size
from slotwise.core.messages import ChatRequest
from slotwise.core.settings import ModelSettings
from slotwise.protocols import limits
from slotwise.protocols.writer import RawRequest
from slotwise.web import media_sources
from slotwise.web.access_log import record_of
from slotwise.web.served_model import ServedModel
from slotwise.web.state import AppState, loaded
from slotwise.web.threads import for_client

Asked = ChatRequest | RawRequest
A = TypeVar("A", bound=Asked)
T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# Not the threads that prepare prompts, so that text never waits for an image.
_threads = ThreadPoolExecutor(2, thread_name_prefix="images")


class _File(NamedTuple):
    at: str
    data: bytes
    digest: bytes
    n_pixels: int


async def prepared(
    request: Request, model: ServedModel, read: Callable[[], A], use: Callable[[A], T]
) -> T:
    """`use(read())` in a thread, with the images loaded in between. Text takes one trip there."""

    def begin() -> tuple[A, list[T]]:
        asked = read()
        return asked, [] if _has_media(asked, model) else [use(asked)]

    asked, done = await for_client(request, begin)
    if done:
        return done[0]
    complete = cast(A, await _with_images(request, model, asked))
    return await for_client(request, lambda: use(complete))


def _has_media(asked: Asked, model: ServedModel) -> bool:
    if isinstance(asked, RawRequest):
        return bool(_raw_images(asked))
    return model.has_vision and chat_media.has_media(asked)


async def _with_images(request: Request, model: ServedModel, asked: Asked) -> Asked:
    if isinstance(asked, ChatRequest):
        images = await _load(request, model, chat_media.images_in(asked))
        return chat_media.with_images(asked, images)
    images = await _load(request, model, parts := _raw_images(asked))
    return replace(asked, images={part.at: it for part, it in zip(parts, images, strict=True)})


async def _load(request: Request, model: ServedModel, parts: Sequence[Media]) -> list[Image]:
    if not model.has_vision:
        raise FieldError(parts[0].at, "this model reads text only; start it with --mmproj")
    if len(parts) > limits.IMAGES:
        raise FieldError(parts[limits.IMAGES].at, f"a request may have {limits.IMAGES} images")
    files = await _read(request, model.settings, parts)
    sizes = [await _size(request, file) for file in files]
    shapes = await _measure(request, model, set(sizes))
    return [_image(file, shapes[size]) for file, size in zip(files, sizes, strict=True)]


async def _read(request: Request, settings: ModelSettings, parts: Sequence[Media]) -> list[_File]:
    """Nothing is decoded until all are known to be within the limits."""
    files, n_bytes, n_pixels = [], 0, 0
    deadline = time.monotonic() + limits.FETCHES_SECONDS
    for part in parts:
        with _naming(part.at):
            if not media_sources.is_remote(part.source):
                data = await _run(request, media_sources.read, part.source, settings.media_path)
            elif time.monotonic() < deadline:
                data = await media_sources.fetch(part.source, settings.media_allow_private_urls)
            else:
                raise pixels.BadImage(f"a request's URLs may take {limits.FETCHES_SECONDS} seconds")
            _hold(request, len(data) - len(part.source))
            files.append(file := await _run(request, _examine, part.at, data))
        n_bytes, n_pixels = n_bytes + len(data), n_pixels + file.n_pixels
        if n_bytes > limits.IMAGES_BYTES or n_pixels > limits.IMAGES_PIXELS:
            most = f"{limits.IMAGES_BYTES >> 20} MiB and {limits.IMAGES_PIXELS} pixels"
            raise FieldError(part.at, f"a request's images may have {most} in all")
    return files


def _hold(request: Request, size: int) -> None:
    """What a body only names counts as part of it."""
    if size > 0:
        state = AppState.of(request)
        record_of(request.scope).body_bytes += size
        state.body_bytes += size
        if state.body_bytes > limits.BODIES_BYTES:
            raise RequestError("too many large requests at once", status=503)


async def _size(request: Request, file: _File) -> Size:
    """An agent sends all its screenshots again with every step, so each is decoded once."""
    sizes, key = AppState.of(request).image_sizes, (record_of(request.scope).owner, file.digest)
    if not (size := sizes.get(key)):
        with _naming(file.at):
            size = sizes[key] = await _run(request, pixels.size, file.data)
    return size


async def _measure(
    request: Request, model: ServedModel, sizes: set[Size]
) -> dict[Size, ImageShape | str]:
    """For each size its shape, or why the projector refuses it. Only a worker can tell."""
    known, engine = model.image_shapes, model.engine
    projector = engine.served.projector if model.has_served else ""
    shapes = {size: shape for size in sizes if (shape := known.get((projector, size)))}
    if unknown := list(sizes - shapes.keys()):
        async with loaded(request, model):
            for size, shape in zip(unknown, await engine.measure(unknown), strict=True):
                shapes[size] = known[engine.served.projector, size] = shape
    return shapes


def _raw_images(asked: RawRequest) -> list[Media]:
    return [piece for prompt in asked.prompts for piece in prompt if isinstance(piece, Media)]


def _examine(at: str, data: bytes) -> _File:
    return _File(at, data, hashlib.sha256(data).digest(), pixels.count(data))


def _image(file: _File, shape: ImageShape | str) -> Image:
    if isinstance(shape, str):
        raise FieldError(file.at, shape)
    if shape.n_tokens > limits.IMAGE_TOKENS:
        reason = f"it takes {shape.n_tokens} tokens, and an image may take {limits.IMAGE_TOKENS}"
        raise FieldError(file.at, reason)
    return Image(file.data, file.digest, shape)


async def _run(request: Request, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    if await request.is_disconnected():
        raise ClientDisconnect
    return await asyncio.get_running_loop().run_in_executor(_threads, function, *arguments)


@contextmanager
def _naming(at: str) -> Iterator[None]:
    try:
        yield
    except pixels.BadImage as error:
        raise FieldError(at, str(error)) from None
