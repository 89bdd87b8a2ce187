"""A model file loaded without its weights, on which llama.cpp itself sizes contexts."""

import math
import re
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from slotwise.backend import sizes
from slotwise.backend.context import Context, ContextShape
from slotwise.backend.model import Model
from slotwise.core.settings import ModelSettings
from slotwise.core.settings.engine import Devices
from slotwise.models.header import read_headers

# The settings that choose where weights go. A change in one takes another load.
PLACING = ["device", "n_gpu_layers", "split_mode", "tensor_split", "main_gpu"]
PLACING += ["cpu_moe", "n_cpu_moe", "n_cpu_ffn", "override_tensor"]
ON_CPU = {name: Devices.model_fields[name].default for name in PLACING} | {"device": ("none",)}


class Outline(NamedTuple):
    tensors: list[tuple[str, int]]  # those that get loaded, with their sizes
    n_layers: int
    n_embd: int
    n_swa: int
    stateful: bool


class Footprint(NamedTuple):
    """Of one context."""

    caches: list[sizes.CacheSize]
    compute: dict[str, int]  # by buffer name
    logits: int


class NoAllocModel:
    """A load takes tenths of a second and a context hundredths, so every answer is kept."""

    def __init__(self, path: Path) -> None:
        headers = read_headers(path)
        self.metadata = headers[0].metadata
        self._path = path
        self._tensors = {tensor.name: tensor for header in headers for tensor in header.tensors}
        self._placing: list[object] = []
        self._models: dict[bool, Model] = {}  # so placed, with and without the draft head
        self._outlines: dict[bool, Outline] = {}
        self._footprints: dict[object, Footprint] = {}

    def layers_with(self, part: str) -> list[int]:
        matches = (re.match(r"blk\.(\d{1,9})\.([^.]*)", name) for name in self._tensors)
        return sorted({int(match[1]) for match in matches if match and part in match[2]})

    def outline(self, settings: ModelSettings, *, load_mtp: bool = False) -> Outline:
        if load_mtp not in self._outlines:
            model = self._load(settings, load_mtp)
            loaded = filter(None, map(self._tensors.get, sizes.loaded_tensors(model.transcript)))
            self._outlines[load_mtp] = Outline(
                tensors=[(t.name, sizes.tensor(t.type, math.prod(t.shape))) for t in loaded],
                n_layers=model.n_layers + model.n_mtp_layers,
                n_embd=model.n_embd,
                n_swa=model.n_swa,
                stateful=model.is_stateful,
            )
        return self._outlines[load_mtp]

    def context(self, settings: ModelSettings, shape: ContextShape, load_mtp: bool) -> Context:
        return Context(self._load(settings, load_mtp), settings, shape)

    def footprint(
        self,
        settings: ModelSettings,
        shape: ContextShape,
        *,
        load_mtp: bool = False,
        head: bool = False,
        beside: Callable[[], Context] | None = None,
    ) -> Footprint:
        """`head`: the context is the MTP head's. `beside` makes the one that it borrows from."""
        key = settings.model_dump_json(), shape, load_mtp, head
        if key not in self._footprints:
            model = self._load(settings, load_mtp)
            with (
                beside() if beside else nullcontext() as other,
                Context(model, settings, shape, head, other) as context,
            ):
                self._footprints[key] = Footprint(
                    caches=list(sizes.caches(context.transcript)),
                    compute=sizes.buffers(context.transcript, "compute"),
                    logits=context.outputs * model.vocabulary.size * 4,
                )
        return self._footprints[key]

    def _load(self, settings: ModelSettings, load_mtp: bool) -> Model:
        if (placing := [getattr(settings, name) for name in PLACING]) != self._placing:
            self.close()
            self._placing = placing
        if load_mtp not in self._models:
            self._models[load_mtp] = Model(self._path, settings, load_mtp=load_mtp, no_alloc=True)
        return self._models[load_mtp]

    def close(self) -> None:
        while self._models:
            self._models.popitem()[1].close()
