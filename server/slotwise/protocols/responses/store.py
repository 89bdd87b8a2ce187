"""Recent responses, kept in memory so that a later request can build on them."""

import threading
from collections import OrderedDict
from typing import NamedTuple

import msgspec

from slotwise.core.errors import RequestError
from slotwise.core.messages import Json
from slotwise.protocols import limits


class _Kept(NamedTuple):
    response: bytes
    # All input, that of earlier responses too: a chain outlives its first links.
    input: bytes

    @property
    def size(self) -> int:
        return len(self.response) + len(self.input)


class Store:
    """The least recently used go first. An `owner`, which is an API key, sees only its own."""

    def __init__(self, capacity: int = limits.STORED_BYTES) -> None:
        self._capacity = capacity
        self._size = 0
        self._kept: OrderedDict[tuple[str, str], _Kept] = OrderedDict()
        self._lock = threading.Lock()

    def keep(self, owner: str, response: Json, input: list[Json]) -> None:
        kept = _Kept(msgspec.json.encode(response), msgspec.json.encode(input))
        if kept.size > self._capacity:
            return
        with self._lock:
            self._kept[owner, response["id"]] = kept
            self._size += kept.size
            while self._size > self._capacity:
                self._size -= self._kept.popitem(last=False)[1].size

    def response(self, owner: str, id: str, param: str | None = None) -> Json:
        return msgspec.json.decode(self._find(owner, id, param).response, type=Json)

    def history(self, owner: str, id: str) -> list[Json]:
        """Every item up to the end of a response."""
        kept = self._find(owner, id, "previous_response_id")
        output: list[Json] = msgspec.json.decode(kept.response)["output"]
        return msgspec.json.decode(kept.input, type=list[Json]) + output

    def item(self, owner: str, id: str, param: str) -> Json:
        """An output item, whose id names its response."""
        response_id = "resp_" + id.partition("_")[2].partition("_")[0]
        output: list[Json] = self.response(owner, response_id, param)["output"]
        for item in output:
            if item["id"] == id:
                return item
        raise RequestError(f"{param}: its response has no such item", param=param, status=404)

    def delete(self, owner: str, id: str) -> None:
        self._find(owner, id, None)
        with self._lock:
            if kept := self._kept.pop((owner, id), None):
                self._size -= kept.size

    def _find(self, owner: str, id: str, param: str | None) -> _Kept:
        with self._lock:
            if kept := self._kept.get((owner, id)):
                self._kept.move_to_end((owner, id))
                return kept
        message = (
            f"response {id[:64]!r} was not found: only recent ones are kept, and none across a "
            "restart or with store=false"
        )
        raise RequestError(message, param=param, status=404)


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"
