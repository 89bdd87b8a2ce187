"""A model's weights, loaded where the settings put them."""

import ctypes
import functools
import logging
import os
from pathlib import Path
from typing import Any, Self

import llama_cpp

from slotwise.backend import devices, library, sizes
from slotwise.backend.overrides import kv_overrides, placements, tensor_overrides
from slotwise.backend.vocabulary import Vocabulary
from slotwise.core.errors import StartupError
from slotwise.core.metadata import hyperparameter
from slotwise.core.settings import ModelSettings

log = logging.getLogger(__name__)

SPLIT_MODES = {"none": 0, "layer": 1, "row": 2, "tensor": 3}
LOAD_MODES = {"auto": -1, "none": 0, "mmap": 1, "mlock": 2, "mmap+mlock": 3, "dio": 4}
LAZY_MODES = {"off": 0, "auto": 1, "on": 2}
NUMA_STRATEGIES = {"distribute": 1, "isolate": 2, "numactl": 3}


class Model:
    """`load_mtp` loads the draft head too.

    A `no_alloc` model has shapes but no weights: it can size a context, and must never decode.
    """

    def __init__(
        self,
        path: Path,
        settings: ModelSettings,
        *,
        load_mtp: bool = False,
        no_alloc: bool = False,
    ) -> None:
        library.start()
        if settings.numa:
            _spread_threads(settings.numa)
        gpus = devices.choose(settings)
        params, self._arrays = _parameters(settings, gpus)
        params.load_mtp = load_mtp
        if no_alloc:  # any other load mode aborts
            params.no_alloc, params.load_mode = True, LOAD_MODES["none"]
        with library.listening() as self.transcript:
            pointer = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not pointer:
            raise StartupError(f"cannot load {path}: {self.transcript.cause}")
        if self.transcript.mentions("failed to mlock"):
            log.warning("--mlock failed, so the weights can be swapped out; raise `ulimit -l`")
        if gpus and not no_alloc:
            self.transcript.warn_of_slowness()

        self.pointer: Any = pointer
        self.no_alloc = no_alloc
        self.devices = [gpu.name for gpu in gpus] or ["CPU"]
        self.vocabulary = Vocabulary(pointer, path, settings.override_kv)
        self.architecture = self.vocabulary.metadata["general.architecture"]
        experts = hyperparameter(self.vocabulary.metadata, "expert_count", "0")
        self.can_cache_experts = bool(gpus) and experts != "0" and settings.split_mode != "tensor"
        self.n_ctx_train: int = llama_cpp.llama_model_n_ctx_train(pointer)
        self.n_embd: int = llama_cpp.llama_model_n_embd(pointer)
        self.n_embd_inp: int = llama_cpp.llama_model_n_embd_inp(pointer)
        self.n_embd_out: int = llama_cpp.llama_model_n_embd_out(pointer)
        self.n_layers: int = llama_cpp.llama_model_n_layer(pointer)
        self.n_mtp_layers: int = llama_cpp.llama_model_n_layer_nextn(pointer)
        self.n_params: int = llama_cpp.llama_model_n_params(pointer)
        self.size_bytes: int = llama_cpp.llama_model_size(pointer)
        self.n_swa: int = llama_cpp.llama_model_n_swa(pointer)
        is_hybrid = llama_cpp.llama_model_is_hybrid(pointer)
        self.is_recurrent: bool = is_hybrid or llama_cpp.llama_model_is_recurrent(pointer)

    @property
    def on_cuda(self) -> bool:
        return any(device.startswith("CUDA") for device in self.devices)

    @property
    def is_stateful(self) -> bool:
        """Whether a part of its memory exists only for a sequence's newest position."""
        return self.is_recurrent or self.n_swa > 0

    @property
    def description(self) -> str:
        """llama.cpp's own guesses the size from the layers, and calls a 360M model 3B."""
        count = self.n_params
        size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"
        file_type = llama_cpp.llama_ftype_name(llama_cpp.llama_model_ftype(self.pointer))
        return f"{self.architecture} {size} {file_type.decode()}"

    @property
    def mapped_bytes(self) -> int:
        """Of the weights that were not copied out of the file, an unused draft head among them."""
        # A mapping's own size tells nothing: it spans the tensors that were copied out of it.
        buffers = sizes.buffers(self.transcript, "model")
        copied = sum(size for name, size in buffers.items() if not name.endswith("_Mapped"))
        return max(self.size_bytes - copied, 0)

    def close(self) -> None:
        """Close its contexts first."""
        if self.pointer:
            llama_cpp.llama_model_free(self.pointer)
            self.pointer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load_mode(settings: ModelSettings) -> str:
    if settings.load_mode:
        return settings.load_mode
    if settings.mlock:
        return "mlock" if settings.mmap is False else "mmap+mlock"
    return {None: "auto", True: "mmap", False: "none"}[settings.mmap]


def _parameters(settings: ModelSettings, gpus: list[devices.Device]) -> tuple[Any, list[object]]:
    """The parameters, and the arrays that they point at, which the model goes on reading."""
    most = llama_cpp.llama_max_devices()
    if len(gpus) > most:
        raise StartupError(f"a model can use {most} devices at most; choose some with --device")
    shares = settings.tensor_split if len(gpus) > 1 else ()
    if any(shares[len(gpus) :]):
        raise StartupError(f"--tensor-split has {len(shares)} shares for {len(gpus)} devices")
    handles = (ctypes.c_void_p * (len(gpus) + 1))(*(gpu.handle for gpu in gpus))
    overrides = tensor_overrides(placements(settings), gpus)

    params = llama_cpp.llama_model_default_params()
    params.devices = ctypes.addressof(handles)
    params.tensor_buft_overrides = ctypes.addressof(overrides)
    params.kv_overrides = kv_overrides(settings.override_kv)
    params.tensor_split = (ctypes.c_float * most)(*shares[:most])
    params.n_gpu_layers = -1 if settings.n_gpu_layers is None else settings.n_gpu_layers
    params.split_mode = SPLIT_MODES[settings.split_mode if gpus else "layer"]
    params.main_gpu = settings.main_gpu if settings.split_mode == "row" else 0
    params.load_mode = LOAD_MODES[load_mode(settings)]
    params.lazy_mode = LAZY_MODES[settings.lazy_mode]
    params.use_extra_bufts = settings.repack
    params.no_host = settings.no_host
    params.check_tensors = settings.check_tensors
    return params, [params, handles, overrides]


@functools.cache  # ggml takes one strategy for the life of the process
def _spread_threads(strategy: str) -> None:
    llama_cpp.llama_numa_init(NUMA_STRATEGIES[strategy])
