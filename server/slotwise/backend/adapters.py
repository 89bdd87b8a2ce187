"""A model's LoRA adapters. llama.cpp applies one mix of them to all that a context computes."""

import ctypes
import os
from collections.abc import Sequence
from typing import Any

import llama_cpp

from slotwise.backend import library
from slotwise.backend.model import Model
from slotwise.core.adapters import Mix
from slotwise.core.errors import RequestError, StartupError
from slotwise.core.stats import AdapterFile


class Adapters:
    """Load them before making a context, whose graph is sized for them. The model frees them."""

    def __init__(self, model: Model, files: Sequence[AdapterFile]) -> None:
        self.files = tuple(files)
        self._pointers = {file.digest: _load(model, file) for file in files}
        self.applied: Mix = ()

    def has(self, mix: Mix) -> bool:
        return all(digest in self._pointers for digest, _ in mix)

    def require(self, mix: Mix) -> None:
        """A request may have been made for an earlier worker."""
        if not self.has(mix):
            message = "an adapter's file has been replaced; send the request again"
            raise RequestError(message, status=503)

    def apply(self, context: Any, mix: Mix) -> None:
        """Any change makes the context's next batch reserve its graphs again."""
        if mix != self.applied:
            self.require(mix)
            pointers = [self._pointers[digest] for digest, _ in mix]
            adapters = (llama_cpp.llama_adapter_lora_p_ctypes * len(mix))(*pointers)
            scales = (ctypes.c_float * len(mix))(*(scale for _, scale in mix))
            llama_cpp.llama_set_adapters_lora(context, adapters, len(mix), scales)
            self.applied = mix


def _load(model: Model, file: AdapterFile) -> Any:
    with library.listening() as log:
        pointer = llama_cpp.llama_adapter_lora_init(model.pointer, os.fsencode(file.path))
    if not pointer:
        raise StartupError(f"cannot apply {file.path} to this model: {log.cause}")
    return pointer
