"""Encodes images on a thread of its own, so that no stream waits for one.

An image is encoded only when a running request is about to compute its cells, so never on a cache
hit. Recent embeddings are kept, for prompts that have the same image after other text.
"""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from cachetools import LRUCache

from slotwise.backend.context import BatchItem
from slotwise.backend.tile import Tile
from slotwise.core import pixels
from slotwise.core.errors import RequestError
from slotwise.core.image_tokens import edge
from slotwise.core.images import ImageShape, PromptImage, Size
from slotwise.core.stats import Stats
from slotwise.engine.request import Request

if TYPE_CHECKING:
    from slotwise.backend.projector import Projector

_AHEAD = 2  # images of one request, so that the next is encoded while the model reads this one

Tiles = dict[int, Tile]  # by their offsets among an image's tokens


class _Key(NamedTuple):
    salt: str  # as in the prompt cache, it keeps one client from timing what another has sent
    digest: bytes
    is_kept: bool


class ImageEncoder:
    def __init__(self, projector: "Projector", budget: int) -> None:
        """`budget` is the bytes of embeddings to keep beyond those in use."""
        self._projector = projector
        self.identity, self.is_causal = projector.identity, projector.is_causal
        self._thread, self._closed = ThreadPoolExecutor(1, "images"), threading.Event()
        self._active: dict[_Key, Future[Tiles]] = {}
        self._recent = LRUCache[_Key, Future[Tiles]](budget, _size)
        self._n_encoded, self._seconds = 0, 0.0

    def shape(self, size: Size) -> ImageShape:
        return self._projector.shape(size)

    def measure(self, sizes: Sequence[Size]) -> list[ImageShape | str]:
        """For each its shape, or why it is refused."""
        shapes: list[ImageShape | str] = []
        for size in sizes:
            try:
                shapes.append(self.shape(size))
            except pixels.BadImage as error:
                shapes.append(str(error))
        return shapes

    def prepare(self, requests: Sequence[Request]) -> None:
        """Start on the images that these will need next, and let go of all others."""
        wanted: set[_Key] = set()
        for request in requests:
            for image in request.images_left()[:_AHEAD]:
                wanted.add(key := _key(request, image))
                if key in self._recent:
                    self._active[key] = self._recent.pop(key)
                elif key not in self._active:
                    self._active[key] = self._start(request, image)
        for key in self._active.keys() - wanted:
            self._retire(key)

    def is_ready(self, request: Request) -> bool:
        """For a request whose next cell is an image's. Raises what the encoding has raised."""
        future = self._active[_key(request, request.images_left()[0])]
        return future.done() and bool(future.result())

    def tile(self, request: Request, item: BatchItem) -> Tile:
        """The part of a tile that an item of a batch computes."""
        image, start = request.images_left()[0], edge(request.tokens, item.position)
        tiles = self._active[_key(request, image)].result()
        return tiles[start - image.start].part(item.position - start, item.end - start)

    def forget(self, salt: str) -> None:
        for key in [key for key in self._recent if key.salt == salt]:
            del self._recent[key]

    def report(self, stats: Stats) -> None:
        stats.images_encoded_total, stats.image_seconds_total = self._n_encoded, self._seconds

    def close(self) -> None:
        self._closed.set()
        self._thread.shutdown(cancel_futures=True)

    def _start(self, request: Request, image: PromptImage) -> Future[Tiles]:
        tokens = request.job.prompt.tokens[image.start : image.end]
        return self._thread.submit(self._encode, image, tokens)

    def _retire(self, key: _Key) -> None:
        """One that has begun is left to finish: a request that was cancelled often comes again."""
        future = self._active[key]
        if future.cancel():
            del self._active[key]
        elif future.done():
            del self._active[key]
            if key.is_kept and not future.exception() and _size(future) <= self._recent.maxsize:
                self._recent[key] = future

    def _encode(self, image: PromptImage, tokens: list[int]) -> Tiles:
        started, picture, tiles = time.perf_counter(), pixels.decode(image.data), {}
        if self.shape(picture.size).tokens(image.digest) != tokens:  # of an earlier worker
            raise RequestError("the projector has changed; send the request again", status=503)
        try:
            for offset, tile in self._projector.encode(picture.size, picture.tobytes()):
                if self._closed.is_set():
                    raise CancelledError
                tiles[offset] = tile
        except pixels.BadImage as error:  # a thin strip can be measured, and yet not be resized
            raise RequestError(str(error)) from None
        self._n_encoded += 1
        self._seconds += time.perf_counter() - started
        return tiles


def _key(request: Request, image: PromptImage) -> _Key:
    return _Key(request.salt, image.digest, request.job.options.cache_prompt)


def _size(future: Future[Tiles]) -> int:
    return sum(tile.rows.nbytes for tile in future.result().values())
