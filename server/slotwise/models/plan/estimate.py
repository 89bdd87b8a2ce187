"""What some settings would take, and where."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Self

from slotwise.backend import sizes
from slotwise.backend.context import CACHE_TYPES, Context, ContextShape, is_quantized
from slotwise.backend.devices import Device
from slotwise.backend.overrides import as_metadata
from slotwise.backend.sizes import CacheSize
from slotwise.core.metadata import hyperparameter
from slotwise.core.settings import ModelSettings
from slotwise.models import drafters
from slotwise.models.adapters import adapter_tensors
from slotwise.models.drafters import DrafterFile
from slotwise.models.header import read_header
from slotwise.models.layout import DraftConfig, draft_settings, layout, speculation
from slotwise.models.plan.layers import Allocation, expert_cache, homes, place, weights
from slotwise.models.plan.machine import RAM, Machine
from slotwise.models.plan.no_alloc import ON_CPU, Footprint, NoAllocModel
from slotwise.models.plan.projector import projector_memory
from slotwise.models.plan.usage import MemoryUsage


class Estimator:
    """While it is `rough`, it sizes compute buffers on the CPU: that needs no GPU, and one load."""

    def __init__(self, settings: ModelSettings, path: Path, machine: Machine) -> None:
        self.machine = machine
        self.rough = machine.is_imagined
        self._main = NoAllocModel(path)
        self._drafter = drafter = drafters.find(settings, path).drafter
        self._draft = NoAllocModel(drafter.path) if drafter and drafter.path else None
        self._adapters = [adapter_tensors(path) for path, _ in settings.lora]
        self._projector = read_header(settings.projector) if settings.projector else None
        self._metadata = self._main.metadata | as_metadata(settings.override_kv)
        self.n_ctx_train = int(hyperparameter(self._metadata, "context_length", 0))
        self.n_layers = int(hyperparameter(self._metadata, "block_count", 0))
        self.expert_layers = self._main.layers_with("_exps")

    def drafts(self, settings: ModelSettings) -> DraftConfig:
        return speculation(settings, self._drafter)

    def is_stateful(self, settings: ModelSettings) -> bool:
        return self._main.outline(
            self._probed(settings), load_mtp=self.drafts(settings).builtin_head
        ).stateful

    def measure(self, settings: ModelSettings, spare: bool = True) -> MemoryUsage:
        """Without `spare` sequences, rows of logits and snapshots, it is llama-server's usage."""
        assert settings.ctx_size
        drafts, probed = self.drafts(settings), self._probed(settings)
        outline = self._main.outline(probed, load_mtp=drafts.builtin_head)
        shapes = layout(settings, drafts, settings.ctx_size, outline.stateful)
        if not spare:
            drafts, shapes = drafts._replace(snapshots=False), shapes.without_spares(drafts.depth)
        main = self._main.footprint(probed, shapes.main, load_mtp=drafts.builtin_head)
        gpus = self.machine.gpus_for(settings)
        adapters = (weights(settings, gpus, each, outline.n_layers) for each in self._adapters)
        items = {
            "weights": list(weights(settings, gpus, outline.tensors, outline.n_layers)),
            "adapters": list(chain.from_iterable(adapters)),
            "KV cache": _spread([c for c in main.caches if not c.recurrent], settings),
            "recurrent state": _spread([c for c in main.caches if c.recurrent], settings),
        }
        if drafts.snapshots and not outline.n_swa and any(c.recurrent for c in main.caches):
            ids = shapes.main.sequences - 1  # all but the scratch
            states = [c._replace(size=c.size // c.cells * ids) for c in main.caches if c.recurrent]
            items["draft snapshots"] = _spread(states, settings)
        compute = self._compute(main, gpus)
        if self.rough and is_quantized(settings) and settings.kv_offload:
            on_cuda = [gpu.name for gpu in gpus if gpu.backend == "CUDA" or not gpu.handle]
            compute += Counter(dict.fromkeys(on_cuda, _converted(main.caches, settings)))
        drafter = drafts.drafter
        if drafter and drafter.block:  # what DFlash reads stays with the output layer
            rows = min(settings.n_batch, settings.ctx_size) * len(drafter.layers)
            items["draft features"] = [Allocation(rows * outline.n_embd * 4, outline.n_layers)]
        if drafter and drafts.builtin_head:
            own = draft_settings(probed, drafter)
            head = self._main.footprint(own, shapes.draft, load_mtp=True, head=True)
            items["MTP context"] = _spread(head.caches, settings)
            compute += self._compute(head, gpus)
        layers = homes(settings, gpus, outline.n_layers)
        parts = {name: place(part, layers) for name, part in items.items()} | {"compute": compute}
        if settings.moe_cache_mib and settings.split_mode != "tensor":
            parts["expert cache"] = expert_cache(settings, gpus, outline.tensors, outline.n_layers)
        if drafter and self._draft:
            beside = partial(self._main.context, probed, shapes.main, drafts.builtin_head)
            own = draft_settings(settings, drafter)
            parts["draft model"] = self._drafter_file(
                self._draft, drafter, own, shapes.draft, beside
            )
        if self._projector:
            parts["projector"] = projector_memory(self._projector, settings, self.machine)
        by_layer = Counter[int | str]()
        for size, home in (item for part in items.values() for item in part):
            by_layer[home] += size
        offloaded = [by_layer[i] for i, layer in enumerate(layers) if RAM not in layer]
        checkpoint = _checkpoint(main.caches, outline.n_swa)
        return MemoryUsage(settings, self.machine, gpus, parts, offloaded, checkpoint)

    def _drafter_file(
        self,
        model: NoAllocModel,
        drafter: DrafterFile,
        settings: ModelSettings,
        shape: ContextShape,
        beside: Callable[[], Context],
    ) -> Counter[str]:
        gpus = self.machine.gpus_for(settings)
        probed, head = self._probed(settings), drafter.is_head
        outline = model.outline(probed, load_mtp=head)
        footprint = model.footprint(probed, shape, load_mtp=head, head=head, beside=beside)
        items = [*weights(settings, gpus, outline.tensors, outline.n_layers)]
        if not drafter.borrows_cells:
            items += _spread(footprint.caches, settings)
        layers = homes(settings, gpus, outline.n_layers)
        return place(items, layers) + self._compute(footprint, gpus)

    def _probed(self, settings: ModelSettings) -> ModelSettings:
        return settings.model_copy(update=ON_CPU) if self.rough else settings

    def _compute(self, footprint: Footprint, gpus: Sequence[Device]) -> Counter[str]:
        compute = Counter({RAM: footprint.logits})
        for buffer, size in footprint.compute.items():
            on_each = self.rough or buffer.startswith("Meta")  # of --split-mode tensor
            for where in [gpu.name for gpu in gpus if on_each or gpu.buffer == buffer] or [RAM]:
                compute[where] += size
        return compute

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for model in filter(None, [self._main, self._draft]):
            model.close()


def _spread(caches: Iterable[CacheSize], settings: ModelSettings) -> list[Allocation]:
    return [
        Allocation(cache.size // len(cache.layers), layer if settings.kv_offload else RAM)
        for cache in caches
        for layer in cache.layers
    ]


def _converted(caches: list[CacheSize], settings: ModelSettings) -> int:
    """One layer's cells in f16, which CUDA's attention needs for a batch."""
    layer = max((it.size // len(it.layers) for it in caches if not it.recurrent), default=0)
    kinds = settings.cache_type_k, settings.cache_type_v, "f16"
    keys, values, f16 = (sizes.tensor(CACHE_TYPES[kind], 256) for kind in kinds)
    return layer * 2 * f16 // (keys + values)


def _checkpoint(caches: list[CacheSize], n_swa: int) -> int:
    """One recurrent state, and one window of the sliding layers, whose cache is made last."""
    states = sum(cache.size // cache.cells for cache in caches if cache.recurrent)
    windows = [cache for cache in caches if not cache.recurrent and n_swa][-1:]
    return states + sum(cache.size * n_swa // cache.cells for cache in windows)
