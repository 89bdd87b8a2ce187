"""Which LoRA adapters a model loads."""

from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from slotwise.core.adapters import LARGEST_SCALE
from slotwise.core.settings.flag import FilePath, Listed, Section, flag


def _scaled(value: Any) -> Any:
    """PATH:SCALE, or a path alone, which may have colons of its own."""
    if isinstance(value, list | tuple):
        return value
    path, colon, scale = str(value).rpartition(":")
    with suppress(ValueError):
        if colon:
            return path, float(scale)
    return value, 1.0


Scale = Annotated[float, Field(ge=-LARGEST_SCALE, le=LARGEST_SCALE)]
ScaledFile = Annotated[tuple[FilePath, Scale], BeforeValidator(_scaled)]


class Lora(Section):
    """LoRA adapters"""

    # One field for both flags, since an adapter's id is its place among all that are given.
    lora: Listed[ScaledFile] = flag(
        (), "Adapters, each as PATH or PATH:SCALE.", "--lora-scaled", repeat=True
    )
    lora_init_without_apply: bool = flag(False, "Load them with a scale of 0.")

    @property
    def lora_scales(self) -> tuple[float, ...]:
        return tuple(0.0 if self.lora_init_without_apply else scale for _, scale in self.lora)
