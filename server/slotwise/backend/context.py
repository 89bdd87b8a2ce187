"""A llama context: one KV pool, and batches of its sequences' tokens.

llama.cpp aborts on a batch with too many tokens or outputs, so both are checked here.
"""

import ctypes
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import llama_cpp
import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import NDArray

from slotwise.backend import library
from slotwise.backend.model import Model
from slotwise.backend.tile import Tile
from slotwise.core.errors import StartupError
from slotwise.core.settings import ModelSettings

log = logging.getLogger(__name__)

Rows = NDArray[np.float32]

CACHE_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8}
CACHE_TYPES |= {"iq4_nl": 20, "bf16": 30, "f8_e4m3": 43}
_UNQUANTIZED = {"f32", "f16", "bf16"}
# The types of K and V for which llama.cpp's default build has a CUDA kernel that does not convert.
_READ_DIRECTLY = [{"q8_0"}, {"q4_0"}, {"f8_e4m3"}]
_CONVERTED = (
    "CUDA converts a KV cache of %s and %s to f16 for every token, which is slow; "
    "use f16, q8_0 or q4_0 for both"
)
FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}
# llama.cpp settles `auto` before it prints its parameters, as for a quantized V, or by a probe.
_FLASH_ATTENTION_ON = ("flash_attn            = enabled", "Flash Attention enabled")
ROPE_SCALINGS = {None: -1, "none": 0, "linear": 1, "yarn": 2}


class ContextShape(NamedTuple):
    n_ctx: int
    sequences: int
    outputs: int  # the most rows of logits that one batch may ask for
    rollback: int = 0  # how many tokens a recurrent state can take back
    ubatch: int | None = None  # or the settings' own
    always_wide: bool = False  # every batch has three tokens or more, for its drafts


class BatchItem(Struct, frozen=True):
    """Consecutive tokens of one sequence, the last `outputs` of which yield logits."""

    seq_id: int
    position: int
    tokens: Sequence[int]
    outputs: int = 0

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)


class Context:
    """With `mtp`, a context for the model's draft head.

    A drafter may borrow the tables and cells of the context that it runs `beside`. One that
    `takes_rows` reads a hidden row with each token, as every head does.
    """

    def __init__(
        self,
        model: Model,
        settings: ModelSettings,
        shape: ContextShape,
        mtp: bool = False,
        beside: "Context | None" = None,
        takes_rows: bool = False,
    ) -> None:
        params = parameters(settings, shape)
        params.ctx_other = beside and beside.pointer
        if mtp:
            params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
        if model.can_cache_experts:  # or else asking for it is an error
            params.moe_cache_size = settings.moe_cache_mib * 2**20
            params.moe_cache_cpu_share = settings.moe_cache_cpu_share
        # With row lists, CUDA converts any other type of cache to f16, all of it, in every batch.
        # Without them, it reads some types directly in a batch of a token or two.
        types = {settings.cache_type_k, settings.cache_type_v}
        converts = model.on_cuda and types != {"f16"}
        is_direct = converts and types in _READ_DIRECTLY and not shape.always_wide
        with library.listening() as self.transcript, _allowing_row_lists(not is_direct):
            pointer = llama_cpp.llama_init_from_model(model.pointer, params)
        if not pointer:
            cause = self.transcript.cause
            raise StartupError(f"cannot create a context of {shape.n_ctx} tokens: {cause}")
        if not model.no_alloc:
            self.transcript.warn_of_slowness()
            if converts and types not in _READ_DIRECTLY:
                log.warning(_CONVERTED, settings.cache_type_k, settings.cache_type_v)
        self.pointer: Any = pointer
        self.model = model
        self.mtp = mtp
        # Read back, because llama.cpp rounds and clamps them.
        self.n_ctx: int = llama_cpp.llama_n_ctx(pointer)
        self.n_batch: int = llama_cpp.llama_n_batch(pointer)
        self.n_ubatch: int = llama_cpp.llama_n_ubatch(pointer)
        self.rollback: int = llama_cpp.llama_n_rs_seq(pointer)
        self.sequences = shape.sequences
        self.outputs: int = min(params.n_outputs_max, self.n_batch)
        # Whether attention reads a sequence's own cells only, so that others' cost nothing.
        self.row_lists = self.transcript.mentions("Flash Attention over K/V rows enabled")
        self.reads_idle_cells = converts or not self.row_lists
        self.converts_if_wide = converts and not self.row_lists
        self.flash_attention = any(map(self.transcript.mentions, _FLASH_ATTENTION_ON))
        # Whether each GPU can work on another micro-batch.
        self.pipelined = self.transcript.mentions("pipeline parallelism enabled")
        self.pipelined &= not self.transcript.mentions("without pipeline parallelism")
        self.input_width = model.n_embd_out if mtp or takes_rows else 0
        self._batch = BatchBuffer(self.n_batch, self.input_width)
        self._view = _View(model.vocabulary.size)
        self._hidden_view = _View(model.n_embd_out)
        self.n_tokens = self._n_outputs = 0  # of the last batch
        self._hidden_for_outputs = False

    def decode(self, items: Sequence[BatchItem], hidden: Rows | None = None) -> Rows:
        self.submit(items, hidden)
        return self.collect()

    def submit(self, items: Sequence[BatchItem], hidden: Rows | None = None) -> None:
        """Start a batch. A GPU goes on computing after this returns."""
        tokens, outputs = self._batch.fill(items)
        if self.input_width:
            if hidden is None or hidden.shape != (tokens, self.input_width):
                raise ValueError("a draft head needs one hidden row for each token")
            self._batch.hidden[:tokens] = hidden
        self._start(self._batch.struct, tokens, outputs)

    def submit_tile(self, tile: Tile, item: BatchItem) -> None:
        """Start a batch of an image's cells alone. The item's position is that of their tile."""
        count, width = tile.rows.shape
        most = self.n_batch if tile.is_causal else self.n_ubatch
        if count > most or width != self.model.n_embd_inp or self.mtp:
            raise ValueError(f"this context cannot take a tile of {count} x {width}")
        batch = tile.batch(item.seq_id, item.position, item.outputs)
        self.set_causal(tile.is_causal)
        try:
            self._start(batch, count, item.outputs)
        finally:
            self.set_causal(True)

    def collect(self, wait: bool = True) -> Rows:
        """The batch's logits, in order, which are valid until the next one is submitted.

        Without `wait`, a batch that has none goes on, and its time counts for a later one.
        """
        if not self._n_outputs:
            if wait:
                llama_cpp.llama_synchronize(self.pointer)
            return self._view.empty
        return self._view.of(llama_cpp.llama_get_logits(self.pointer), self._n_outputs)

    def keep_hidden(self, outputs_only: bool = False) -> None:
        """Have each batch leave the rows that a draft head reads."""
        # For its outputs alone, a head gives the wrong rows unless every token is an output.
        llama_cpp.llama_set_embeddings_nextn(self.pointer, True, outputs_only)
        self._hidden_for_outputs = outputs_only

    def hidden(self) -> Rows:
        """A row for each token of the last batch, or for each of its outputs."""
        count = self._n_outputs if self._hidden_for_outputs else self.n_tokens
        rows = llama_cpp.llama_get_embeddings_nextn(self.pointer)
        return self._hidden_view.of(rows, count).copy()

    def set_causal(self, causal: bool) -> None:
        """If not, a batch must fit in a micro-batch."""
        llama_cpp.llama_set_causal_attn(self.pointer, causal)

    def close(self) -> None:
        if self.pointer:
            llama_cpp.llama_free(self.pointer)
            self.pointer = None

    def _start(self, batch: Any, tokens: int, outputs: int) -> None:
        if outputs > self.outputs:
            raise ValueError(f"{outputs} outputs in a context made for {self.outputs}")
        if self.model.no_alloc:
            raise ValueError("a model without weights cannot decode")
        if status := llama_cpp.llama_decode(self.pointer, batch):
            raise RuntimeError(f"llama_decode failed with status {status} on {tokens} tokens")
        self.n_tokens, self._n_outputs = tokens, outputs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def parameters(settings: ModelSettings, shape: ContextShape) -> Any:
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = shape.n_ctx
    params.n_batch = max(settings.n_batch, shape.sequences)
    params.n_ubatch = shape.ubatch or settings.n_ubatch
    params.n_seq_max = shape.sequences
    params.n_rs_seq = max(0, min(shape.rollback, params.n_ubatch - 2, params.n_batch - 2))
    params.n_outputs_max = max(shape.outputs, shape.sequences)
    params.n_threads = settings.n_threads
    params.n_threads_batch = settings.n_threads_batch
    params.kv_unified = True
    params.swa_full = False  # even a full one overwrites cells behind the window, and saves none
    params.flash_attn_type = FLASH_ATTENTION[settings.flash_attn]
    params.type_k = CACHE_TYPES[settings.cache_type_k]
    params.type_v = CACHE_TYPES[settings.cache_type_v]
    params.offload_kqv = settings.kv_offload
    params.op_offload = settings.op_offload
    params.no_perf = True
    params.rope_scaling_type = ROPE_SCALINGS[settings.rope_scaling]
    for name, value in rope(settings).items():
        setattr(params, name, value)
    return params


def is_quantized(settings: ModelSettings) -> bool:
    return not {settings.cache_type_k, settings.cache_type_v} <= _UNQUANTIZED


@contextmanager
def _allowing_row_lists(allowed: bool) -> Iterator[None]:
    """llama.cpp's only switch is a variable, which it reads as it makes a context."""
    name = "LLAMA_KV_ROWS_DISABLE"
    if is_ours := not allowed and name not in os.environ:
        os.environ[name] = "1"
    try:
        yield
    finally:
        if is_ours:
            del os.environ[name]


def rope(settings: ModelSettings) -> dict[str, float]:
    """The RoPE parameters that the user has set, by llama.cpp's names."""
    names = ["rope_freq_base", "yarn_orig_ctx", "yarn_ext_factor", "yarn_attn_factor"]
    values = {
        name: getattr(settings, name) for name in [*names, "yarn_beta_slow", "yarn_beta_fast"]
    }
    values["rope_freq_scale"] = settings.frequency_scale
    return {name: value for name, value in values.items() if value is not None}


class BatchBuffer:
    """A llama_batch over numpy arrays, which fill seventy times faster than ctypes ones."""

    def __init__(self, size: int, width: int = 0) -> None:
        self.hidden = np.zeros((size, width), np.float32)
        self._tokens, self._positions, self._sequences = np.zeros((3, size), np.int32)
        self._wanted = np.zeros(size, np.int8)
        arrays = self._tokens, self._positions, self._sequences, self._wanted
        self._views = [array.data for array in arrays]
        self._ones = np.ones(size, np.int32)
        self._count = np.arange(size, dtype=np.int32)
        self._table = self._sequences.ctypes.data + 4 * np.arange(size, dtype=np.uintp)
        ints = ctypes.POINTER(ctypes.c_int32)
        self.struct: Any = llama_cpp.llama_batch(
            token=self._tokens.ctypes.data_as(ints),
            embd=self.hidden.ctypes.data_as(ctypes.POINTER(ctypes.c_float)) if width else None,
            pos=self._positions.ctypes.data_as(ints),
            n_seq_id=self._ones.ctypes.data_as(ints),
            seq_id=self._table.ctypes.data_as(ctypes.POINTER(ints)),
            logits=self._wanted.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )

    def fill(self, items: Sequence[BatchItem]) -> tuple[int, int]:
        """Returns how many tokens and outputs there are."""
        end = total_outputs = 0
        ids, positions, sequences, wanted = self._views
        for sequence, position, tokens, outputs in map(astuple, items):
            start, end = end, end + len(tokens)
            if end > len(self._tokens) or not 0 <= outputs <= end - start:
                raise ValueError(f"a batch holds {len(self._tokens)} tokens, each with one output")
            if end - start <= 16:  # the usual case, where numpy's calls cost more than a loop
                for at, token in enumerate(tokens, start):
                    ids[at], positions[at] = token, position + at - start
                    sequences[at], wanted[at] = sequence, at >= end - outputs
            else:
                self._tokens[start:end] = tokens
                self._positions[start:end] = self._count[: end - start] + position
                self._sequences[start:end] = sequence
                self._wanted[start:end] = self._count[: end - start] >= end - start - outputs
            total_outputs += outputs
        self.struct.n_tokens = end
        return end, total_outputs


class _View:
    """A numpy view of rows that llama.cpp owns. Making one is slow, and they seldom move."""

    def __init__(self, width: int) -> None:
        self.empty: Rows = np.empty((0, width), np.float32)
        self._rows = self.empty
        self._address = 0

    def of(self, pointer: Any, count: int) -> Rows:
        address = ctypes.addressof(pointer.contents)
        if address != self._address or count > len(self._rows):
            width = self.empty.shape[1]
            floats = (ctypes.c_float * (count * width)).from_address(address)
            self._rows = np.frombuffer(floats, np.float32).reshape(count, width)
            self._address = address
        return self._rows[:count]
