"""The inputs of some of a model's layers, which EAGLE3 and DFlash read, and batches of them."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import llama_cpp
import numpy as np

from slotwise.backend.context import Context, Rows


class Features:
    """Has each batch of the main context leave them. A token's row is its layers side by side."""

    def __init__(self, main: Context, layers: Sequence[int], hidden_last: bool = False) -> None:
        """With `hidden_last`, the layer after the last stands for the hidden rows."""
        if not all(0 <= layer <= main.model.n_layers for layer in layers):
            raise ValueError(f"the model has {main.model.n_layers} layers, not {layers}")
        self._main, self._layers = main, layers
        self._hidden = main.model.n_layers if hidden_last else None
        self.width = len(layers) * main.model.n_embd
        self.on_device = False
        for layer in layers:
            if layer == self._hidden:
                main.keep_hidden()
            else:
                llama_cpp.llama_set_embeddings_layer_inp(main.pointer, layer, True)

    def keep_on_device(self, reader: Context) -> None:
        """Spare them the way through RAM, if the reader can take them as the device holds them."""
        if list(self._layers) == sorted(set(self._layers)):
            llama_cpp.llama_set_embeddings_layer_inp_dev(self._main.pointer, True)
            self.on_device = llama_cpp.llama_supports_embd_row(reader.pointer)
            llama_cpp.llama_set_embeddings_layer_inp_dev(self._main.pointer, self.on_device)

    def read(self) -> Rows:
        """A row for each token of the last batch."""
        if self.on_device:
            raise ValueError("the features are kept on the device")
        return np.hstack([self._layer(layer) for layer in self._layers])

    def _layer(self, layer: int) -> Rows:
        if layer == self._hidden:
            return self._main.hidden()
        rows = llama_cpp.llama_get_embeddings_layer_inp(self._main.pointer, layer)
        return np.ctypeslib.as_array(rows, (self._main.n_tokens, self._main.model.n_embd))


class Placed(NamedTuple):
    row: int  # of the features
    seq_id: int
    position: int


class FeatureBatch:
    """Passes features through a drafter's context, a micro-batch at a time."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._batch: Any = llama_cpp.llama_batch_ext_init(context.pointer)
        weakref.finalize(self, llama_cpp.llama_batch_ext_free, self._batch).atexit = False

    def inject(self, places: Sequence[Placed], features: Features) -> None:
        """DFlash: turn the last batch's features into cells."""
        rows = None if features.on_device else features.read()
        for at in range(0, len(places), size := self._context.n_ubatch):
            self._process(llama_cpp.LLAMA_PROCESS_TYPE_DECODE, places[at : at + size], rows)

    def fuse(self, rows: Rows) -> Rows:
        """EAGLE3: turn features into the rows that its decoder reads."""
        context, fused = self._context, []
        # llama.cpp sets logits aside for each, and checks positions that it has no use for.
        for at in range(0, len(rows), size := min(context.n_ubatch, context.outputs)):
            part = rows[at : at + size]
            places = [Placed(row, context.sequences - 1, row) for row in range(len(part))]
            self._process(llama_cpp.LLAMA_PROCESS_TYPE_ENCODE, places, part)
            result = llama_cpp.llama_get_embeddings_nextn(context.pointer)
            fused.append(np.ctypeslib.as_array(result, (len(part), context.model.n_embd)).copy())
        return np.concatenate(fused)

    def _process(self, kind: int, places: Sequence[Placed], rows: Rows | None) -> None:
        batch, floats = self._batch, ctypes.POINTER(ctypes.c_float)
        llama_cpp.llama_batch_ext_clear(batch)
        for row, seq_id, position in places:
            if rows is None:
                index = llama_cpp.llama_batch_ext_add_embd_row(batch, seq_id, row)
            else:
                values = llama_cpp.llama_embd(rows[row].ctypes.data_as(floats), 1, rows.shape[1])
                index = llama_cpp.llama_batch_ext_add_embd(batch, seq_id, values)
            planes: Any = (ctypes.c_int32 * 4)(position, position, position, 0)
            if not llama_cpp.llama_batch_ext_set_pos(batch, index, planes):
                raise ValueError("llama.cpp refused a row of features")
        if status := llama_cpp.llama_process(self._context.pointer, kind, batch):
            raise RuntimeError(f"llama_process failed with status {status} on {len(places)} rows")
