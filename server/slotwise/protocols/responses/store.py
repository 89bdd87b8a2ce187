"""Recent responses, kept in memory so that a later request can build on them.

A response holds only its own items and points to the one before it, so a chain takes linear space.
Using a response also uses all before it, and uses them last: none is evicted before those that
build on it, and the cache's count of bytes misses nothing that is still held.
"""

import threading
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from cachetools import LRUCache

from slotwise.core.errors import FieldError, RequestError
from slotwise.core.messages import Json
from slotwise.protocols import limits


@dataclass(slots=True, eq=False, repr=False)
class StoredResponse:
    key: tuple[str, str]  # its owner and its id
    document: bytes  # empty once it is deleted
    items: bytes  # its input, then its output
    previous: "StoredResponse | None"

    def size(self) -> int:
        return len(self.document) + len(self.items)

    def chain(self) -> Iterator["StoredResponse"]:
        """This response and all before it, newest first."""
        link: StoredResponse | None = self
        while link:
            yield link
            link = link.previous

    def history(self) -> Iterator[Json]:
        for link in reversed(list(self.chain())):
            yield from msgspec.json.decode(link.items)


class ResponseStore:
    """The least recently used go first. An `owner`, which is an API key, sees only its own."""

    def __init__(self, capacity: int = limits.STORED_BYTES) -> None:
        self._cache = LRUCache[tuple[str, str], StoredResponse](capacity, StoredResponse.size)
        self._lock = threading.Lock()

    def keep(
        self, owner: str, response: Json, input: list[Json], previous: StoredResponse | None = None
    ) -> None:
        items = msgspec.json.encode(input + response["output"])
        document = msgspec.json.encode(response)
        new = StoredResponse((owner, response["id"]), document, items, previous)
        if sum(link.size() for link in new.chain()) <= self._cache.maxsize:
            with self._lock:
                self._use(new)

    def find(self, owner: str, id: str, param: str | None = None) -> StoredResponse:
        with self._lock:
            stored = self._cache.get((owner, id))
            if stored and stored.document:
                self._use(stored)
                return stored
        message = (
            f"response {id[:64]!r} was not found: only recent ones are kept, and none across a "
            "restart or with store=false"
        )
        raise RequestError(message, param=param, status=404)

    def response(self, owner: str, id: str, param: str | None = None) -> Json:
        return msgspec.json.decode(self.find(owner, id, param).document, type=Json)

    def item(self, owner: str, id: str, param: str) -> Json:
        """An output item, whose id names its response."""
        response_id = "resp_" + id.partition("_")[2].partition("_")[0]
        output: list[Json] = self.response(owner, response_id, param)["output"]
        for item in output:
            if item["id"] == id:
                return item
        raise FieldError(param, "its response has no such item", status=404)

    def delete(self, owner: str, id: str) -> None:
        """Its items stay for the responses that build on it, until they are evicted."""
        self.find(owner, id).document = b""

    def _use(self, stored: StoredResponse) -> None:
        for link in stored.chain():
            self._cache[link.key] = link  # which also brings back one that went during the reply


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"
