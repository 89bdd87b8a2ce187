"""A model with its tensors in other types.

llama.cpp chooses the types and ggml does the arithmetic, so the tensors are llama-quantize's. The
loop is here so that it can read a fork's type too, and refuse a job before it begins.
"""

import functools
import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from gguf.constants import GGML_QUANT_VERSION

from slotwise.backend import quants
from slotwise.backend.quants import Floats, Recipe, TensorType
from slotwise.core.errors import StartupError
from slotwise.models import rewrite, tq3
from slotwise.models.rewrite import Gguf, Tensor

TQ3_4S = TensorType(tq3.TYPE, "TQ3_4S", tq3.BLOCK, tq3.BLOCK_BYTES, quantized=True)
SLAB = 2**20  # weights that a thread converts at a time
# Without an importance matrix these give noise, and llama-quantize refuses them.
FRAGILE = {"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS"}
ENDS = ("output.weight", "token_embd.weight", "per_layer_token_embd.weight")


class Conversion(NamedTuple):
    """Of one tensor. It may leave the type as it is."""

    name: str
    tensor: Tensor
    old: TensorType
    new: TensorType

    @property
    def weights(self) -> int:
        return math.prod(self.tensor.shape)

    @property
    def size(self) -> int:
        return self.new.size(self.weights)


def plan(model: Gguf, recipe: Recipe) -> list[Conversion]:
    old = {name: _type_of(name, tensor, model) for name, tensor in model.tensors.items()}
    known = {  # to llama.cpp
        name: tensor._replace(type=quants.F16, size=2 * math.prod(tensor.shape))
        if old[name] == TQ3_4S
        else tensor._replace(size=old[name].size(math.prod(tensor.shape)))
        for name, tensor in model.tensors.items()
    }
    with rewrite.hollow(model._replace(tensors=known)) as path:
        new = quants.choose_types(path, recipe)
    if new.keys() != old.keys():
        raise StartupError(f"llama.cpp chose no type for {min(old.keys() - new.keys())!r}")
    steps = [Conversion(name, model.tensors[name], old[name], new[name]) for name in new]
    for step in steps:
        if (width := step.tensor.shape[0]) % step.new.block:
            raise StartupError(
                f"{step.name} cannot be {step.new.name}: its rows have {width} weights, "
                f"and a block has {step.new.block}"
            )
    return steps


def obstacle(
    steps: list[Conversion], recipe: Recipe, imatrix: dict[str, Floats], allow_requantize: bool
) -> str | None:
    """What stands in the way of the job, and how to get past it."""
    fragile = FRAGILE | ({"Q2_K"} if recipe.file_type == quants.FILE_TYPES["Q2_K_S"] else set())
    only_way = any(step.old == TQ3_4S for step in steps)  # to run this model
    if imatrix and not any(step.name in imatrix for step in steps if step.name not in ENDS):
        return "the importance matrix is of another model: it has none of this one's tensors"
    for step in (step for step in steps if step.new != step.old):
        if step.old.quantized and not (allow_requantize or only_way):
            return (
                f"{step.name} is {step.old.name} already, and the two errors would add up; start "
                "from an F16 or BF16 file, or pass --allow-requantize"
            )
        if _importance(step, imatrix) is not None:
            continue
        if step.name in imatrix and step.name not in ENDS:
            return f"the importance matrix is of another model: its {step.name} has another size"
        if step.new.needs_imatrix or (step.new.name in fragile and step.name not in ENDS):
            if not imatrix:
                return f"{step.new.name} needs an importance matrix: pass --imatrix FILE"
            layer = ".".join(step.name.split(".")[:2])
            return (
                f"{step.name} is not in the importance matrix, as is usual for an MTP head, and "
                f"{step.new.name} needs it; pass --tensor-type '{layer}[.]=q8_0'"
            )
    return None


def converted(
    model: Gguf, steps: list[Conversion], recipe: Recipe, imatrix: dict[str, Floats], threads: int
) -> Gguf:
    """The work is done while the result is written."""
    tensors = {}
    for step in steps:
        pieces = functools.partial(_pieces, step, _importance(step, imatrix), threads)
        new = Tensor(step.tensor.shape, step.new.id, step.size, pieces)
        tensors[step.name] = step.tensor if step.new == step.old else new
    return model._replace(tensors=tensors).with_values(
        {"general.file_type": recipe.file_type, "general.quantization_version": GGML_QUANT_VERSION}
    )


def _type_of(name: str, tensor: Tensor, model: Gguf) -> TensorType:
    if tensor.type in quants.TYPES:
        return quants.TYPES[tensor.type]
    size = model.padded(TQ3_4S.size(math.prod(tensor.shape)))
    if tensor.type != tq3.TYPE:
        origin = "from a fork, or a later version"
    elif model.padded(tensor.size) != size or tensor.shape[0] % tq3.BLOCK:
        origin = "not TQ3_4S, by its size, but another fork's"
    else:
        return TQ3_4S
    raise StartupError(f"{name} has type {tensor.type} ({origin}), which cannot be read")


def _importance(step: Conversion, imatrix: dict[str, Floats]) -> Floats | None:
    """A row for each expert."""
    width, columns = step.tensor.shape[0], imatrix.get(step.name)
    if columns is None or len(columns) != width * math.prod(step.tensor.shape[2:]):
        return None
    return columns.reshape(-1, width)


def _pieces(step: Conversion, importance: Floats | None, threads: int, _: int) -> Iterator[bytes]:
    width, height, *_rest = (*step.tensor.shape, 1)
    # A slab is a whole number of rows of one expert.
    rows = next(n for n in range(min(height, SLAB // width or 1), 0, -1) if height % n == 0)

    def convert(data: bytes, expert: int) -> bytes:
        weights = tq3.dequantize(data) if step.old == TQ3_4S else quants.dequantize(data, step.old)
        columns = None if importance is None else importance[expert]
        return quants.quantize(weights.reshape(rows, width), step.new, columns)

    # The slabs are counted, since the padding of a type that gguf does not know is read too.
    slabs = range(0, step.weights // width, rows)
    pending = deque[Future[bytes]]()
    with ThreadPoolExecutor(threads) as pool:
        for row, data in zip(slabs, step.tensor.pieces(step.old.size(rows * width)), strict=False):
            pending.append(pool.submit(convert, data, row // height))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)
