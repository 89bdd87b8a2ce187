"""A multimodal projector, through libmtmd: from pixels to embeddings that the model reads.

Each image is tokenized alone, so no text ever reaches libmtmd to be taken for its marker.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from llama_cpp import mtmd_cpp as mtmd
from numpy.typing import NDArray

from slotwise.backend import devices, library
from slotwise.backend.context import FLASH_ATTENTION, Context
from slotwise.backend.tile import Tile
from slotwise.core.errors import StartupError
from slotwise.core.image_tokens import FEWEST_CELLS
from slotwise.core.images import ImageShape, Size, TileShape
from slotwise.core.pixels import BadImage
from slotwise.core.settings import ModelSettings

_LARGE = (4096, 4096)  # more than any projector takes in unscaled


class Projector:
    """One thread may encode while another measures, or decodes with the model."""

    def __init__(self, path: Path, context: Context, settings: ModelSettings, identity: str):
        self.identity, self._n_ubatch = identity, context.n_ubatch
        self._width = context.model.n_embd_inp
        library.take_log(mtmd.mtmd_helper_log_set)
        self._pointer = _load(path, context, settings, settings.image_max_tokens)
        # If not, a tile's cells attend to each other, and so must all be in one micro-batch.
        self.is_causal = not mtmd.mtmd_decode_use_non_causal(self._pointer, None)
        self._has_mrope = mtmd.mtmd_decode_use_mrope(self._pointer)
        if not self.is_causal and max(_cells(self._measure(_LARGE))) > self._n_ubatch:
            self.close()
            self._pointer = _load(path, context, settings, self._n_ubatch)
        if not self.is_causal:
            self.identity += f"-{self._n_ubatch}"

    def shape(self, size: Size) -> ImageShape:
        """It takes no time. --image-max-tokens is no bound: a thin strip can have many more."""
        shape = self._measure(size)
        cells = _cells(shape)
        if min(cells) < FEWEST_CELLS:
            raise BadImage(f"it has under {FEWEST_CELLS} tokens; raise --image-min-tokens")
        if not self.is_causal and max(cells) > self._n_ubatch:
            raise BadImage(f"this model reads its {max(cells)} tokens at once; raise --ubatch-size")
        return shape

    def encode(self, size: Size, rgb: bytes) -> Iterator[tuple[int, Tile]]:
        """Each tile, after its offset among the image's tokens. One can take many seconds."""
        if len(rgb) != 3 * size[0] * size[1]:
            raise ValueError(f"{len(rgb)} bytes are no RGB image of size {size}")
        offset = 0
        with self._chunks(size, rgb) as chunks:
            for chunk in chunks:
                if not _is_text(chunk):
                    yield offset, self._encode(chunk)
                offset += mtmd.mtmd_input_chunk_get_n_tokens(chunk)

    def close(self) -> None:
        """Before its model is closed."""
        if self._pointer:
            mtmd.mtmd_free(self._pointer)
            self._pointer = None

    def _measure(self, size: Size) -> ImageShape:
        with self._chunks(size, None) as chunks:
            return ImageShape(self.identity, [_describe(chunk) for chunk in chunks])

    @contextmanager
    def _chunks(self, size: Size, rgb: bytes | None) -> Iterator[list[Any]]:
        """Without pixels they can be counted, but not encoded."""
        pixels: Any = ctypes.cast(ctypes.c_char_p(rgb), ctypes.POINTER(ctypes.c_uint8))
        bitmap: Any = mtmd.mtmd_bitmap_init(*size, pixels)
        chunks: Any = mtmd.mtmd_input_chunks_init()
        parts: Any = ctypes.pointer(ctypes.pointer(mtmd.mtmd_input_part(None, bitmap)))
        try:
            if mtmd.mtmd_tokenize_from_parts(self._pointer, chunks, parts, 1, False):
                raise BadImage(f"the projector cannot take an image of {size[0]} x {size[1]}")
            count = mtmd.mtmd_input_chunks_size(chunks)
            yield [mtmd.mtmd_input_chunks_get(chunks, index) for index in range(count)]
        finally:
            mtmd.mtmd_input_chunks_free(chunks)
            mtmd.mtmd_bitmap_free(bitmap)

    def _encode(self, chunk: Any) -> Tile:
        if mtmd.mtmd_encode_chunk(self._pointer, chunk):
            raise RuntimeError("the projector could not encode an image; the log says why")
        n_cells = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        output: Any = mtmd.mtmd_get_output_embd(self._pointer)
        rows = np.ctypeslib.as_array(output, (n_cells, self._width)).copy()
        if not np.isfinite(rows).all():
            raise RuntimeError("the projector's output is not finite; try --no-mmproj-offload")
        origin = self._positions(chunk, n_cells, 0)
        return Tile(rows, origin, self._positions(chunk, n_cells, 1) - origin, self.is_causal)

    def _positions(self, chunk: Any, n_cells: int, start: int) -> NDArray[np.int32]:
        if not self._has_mrope:
            return np.arange(start, start + n_cells, dtype=np.int32)[None]
        found = np.empty((n_cells, 4), np.int32)
        pointer = found.ctypes.data_as(ctypes.POINTER(mtmd.mtmd_decoder_pos))
        image: Any = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
        mtmd.mtmd_helper_image_get_decoder_pos(image, start, pointer)
        return found.T[[0, 2, 1, 3]]  # it gives t, x, y, z, and a batch takes t, y, x, z


def _load(path: Path, context: Context, settings: ModelSettings, max_tokens: int | None) -> Any:
    gpu = devices.for_projector(devices.accelerators(), settings)
    params = mtmd.mtmd_context_params_default()
    params.use_gpu, params.device = bool(gpu), ctypes.c_void_p(gpu.handle if gpu else None)
    params.n_threads = settings.n_threads_batch
    params.flash_attn_type = FLASH_ATTENTION[settings.flash_attn]
    params.image_min_tokens = settings.image_min_tokens or -1
    params.image_max_tokens = max_tokens or -1
    params.warmup, params.print_timings = settings.warmup, False
    with library.listening() as transcript:
        pointer = mtmd.mtmd_init_from_file(os.fsencode(path), context.model.pointer, params)
    if not pointer:
        cause = transcript.cause.partition("\n")[0].removeprefix("mtmd_init_from_file: error: ")
        raise StartupError(f"cannot load the projector {path}: {cause}")
    if not mtmd.mtmd_support_vision(pointer):
        mtmd.mtmd_free(pointer)
        raise StartupError(f"{path} is not a projector for images, and audio is not supported")
    return pointer


def _is_text(chunk: Any) -> bool:
    return bool(mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT)


def _describe(chunk: Any) -> list[int] | TileShape:
    count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
    if not _is_text(chunk):
        return TileShape(count, mtmd.mtmd_input_chunk_get_n_pos(chunk))
    tokens: Any = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(ctypes.c_size_t()))
    return list(tokens[:count])


def _cells(shape: ImageShape) -> list[int]:
    return [chunk.n_cells for chunk in shape.chunks if isinstance(chunk, TileShape)]
