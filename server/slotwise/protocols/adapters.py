"""llama-server's list of LoRA scales: a request's `lora`, and the body of POST /lora-adapters."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from slotwise.core.adapters import LARGEST_SCALE
from slotwise.core.errors import FieldError
from slotwise.protocols.body import RequestBody


class AdapterScale(Struct):
    id: int
    scale: Annotated[float, Meta(ge=-LARGEST_SCALE, le=LARGEST_SCALE)]


def scales(given: Sequence[AdapterScale], count: int) -> tuple[float, ...]:
    """For each of `count` adapters. One that is left out is off."""
    by_id = {each.id: each.scale for each in given}
    if not all(0 <= id < count for id in by_id):
        known = f"adapter ids run from 0 to {count - 1}" if count else "no adapter is loaded"
        raise FieldError("lora", f"{known} (see --lora)")
    return tuple(by_id.get(id, 0.0) for id in range(count))


class AdaptedBody(RequestBody, kw_only=True):
    lora: list[AdapterScale] | None = None

    def adapter_scales(self, defaults: tuple[float, ...]) -> tuple[float, ...]:
        """An empty list leaves the defaults, as in llama-server."""
        return scales(self.lora, len(defaults)) if self.lora else defaults
