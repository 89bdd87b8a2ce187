"""Write a model in another quantization, as llama-quantize does."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from slotwise.backend import quants
from slotwise.backend.quants import Recipe
from slotwise.cli import arguments, tables
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from slotwise.core.settings.engine import Threads
from slotwise.core.settings.flag import FilePath, flag, operand
from slotwise.core.settings.serving import Logs
from slotwise.core.text import amount
from slotwise.models import imatrix, quantize, rewrite
from slotwise.models.quantize import Conversion

log = logging.getLogger(__name__)


def _file_type(text: str) -> str:
    by_number = {str(number): name for name, number in reversed(quants.FILE_TYPES.items())}
    if (name := by_number.get(text, text.upper())) in quants.FILE_TYPES:
        return name
    if name in quants.WRITABLE:
        raise ValueError(f"only tensors have this type, as in Q8_0 --tensor-type ffn_={name}")
    raise ValueError(f"expected one of {', '.join(sorted(quants.FILE_TYPES))}")


def _tensor_type(text: str) -> str:
    if text.upper() not in quants.WRITABLE:
        raise ValueError(f"expected one of {', '.join(sorted(quants.WRITABLE))}")
    return text.upper()


def _override(text: Any) -> tuple[str, str]:
    pattern, _, name = str(text).rpartition("=")
    try:
        re.compile(pattern or "(")
    except re.error:
        raise ValueError("expected a regular expression and a type, as in attn_v=q6_k") from None
    return pattern.lower(), _tensor_type(name)


TensorTypeName = Annotated[str, AfterValidator(_tensor_type)]


class Flags(Logs):
    """Quantizing"""

    source: FilePath = operand("IN", "The model, best as F16 or BF16.")
    target: str = operand("OUT", "The file to write. A dry run needs none.")
    kind: str = operand("TYPE", "Such as Q4_K_M, IQ4_XS or Q8_0.", "")
    threads_given: Threads = operand("[THREADS]", "As -t.", None)
    allow_requantize: bool = flag(False, "Convert tensors that are quantized already.")
    imatrix: FilePath | None = flag(None, "An importance matrix, from llama-imatrix.")
    tensor_type: tuple[Annotated[tuple[str, str], BeforeValidator(_override)], ...] = flag(
        (), "The type of tensors whose names match: PATTERN=TYPE.", repeat=True
    )
    output_tensor_type: TensorTypeName | None = flag(None, "The type of output.weight.")
    token_embedding_type: TensorTypeName | None = flag(None, "The type of the embeddings.")
    leave_output_tensor: bool = flag(False, "Keep output.weight as it is.")
    pure: bool = flag(False, "Use one tensor type throughout, not a mixture.")
    dry_run: bool = flag(False, "Only say what the result would be.", action=True)
    threads: Threads = flag(None, "CPU threads; by default, one per core.", "-t")


def run(words: list[str]) -> int:
    flags = arguments.read(Flags, words, "quantize")
    if not (flags.kind or flags.dry_run):
        raise StartupError("write `slotwise quantize IN OUT TYPE`")
    try:
        name = _file_type(flags.kind or flags.target)
    except ValueError as error:
        raise StartupError(f"TYPE {flags.kind or flags.target!r}: {error}") from None
    target = Path(flags.target).expanduser()
    if not flags.dry_run:
        rewrite.check_target(target)
    model, recipe = rewrite.read(flags.source), _recipe(flags, name)
    columns, chunks = imatrix.read(flags.imatrix) if flags.imatrix else imatrix.Imatrix({}, None)
    steps = quantize.plan(model, recipe)
    obstacle = quantize.obstacle(steps, recipe, columns, flags.allow_requantize)
    if obstacle and not flags.dry_run:
        raise StartupError(obstacle)

    threads = flags.threads_given or Settings.of(flags).n_threads
    result = quantize.converted(model, steps, recipe, columns, threads)
    if flags.imatrix:
        facts = {"file": flags.imatrix.name, "entries_count": len(columns), "chunks_count": chunks}
        result = result.with_values({f"quantize.imatrix.{key}": facts[key] for key in facts})
    _show(steps, model.size, result.size)
    for warning in filter(None, [*_surprises(steps, recipe, name), obstacle]):
        log.warning("%s", warning)
    if not flags.dry_run:
        rewrite.write(result, target)
        print(f"Wrote {target}.")
    return 0


def _recipe(flags: Flags, name: str) -> Recipe:
    return Recipe(
        quants.FILE_TYPES[name],
        tuple((pattern, quants.WRITABLE[kind]) for pattern, kind in flags.tensor_type),
        quants.WRITABLE.get(flags.output_tensor_type or ""),
        quants.WRITABLE.get(flags.token_embedding_type or ""),
        flags.leave_output_tensor,
        flags.pure,
        has_imatrix=flags.imatrix is not None,
    )


def _by_type(steps: list[Conversion]) -> dict[str, list[Conversion]]:
    """The type that holds most weights comes first."""
    groups = defaultdict(list)
    for step in steps:
        groups[step.new.name].append(step)
    return dict(sorted(groups.items(), key=lambda group: -sum(s.weights for s in group[1])))


def _show(steps: list[Conversion], old_size: int, new_size: int) -> None:
    total = sum(step.weights for step in steps)
    rows = [
        (
            name,
            str(len(group)),
            f"{sum(step.weights for step in group) / total:.1%}",
            amount(sum(step.size for step in group)),
        )
        for name, group in _by_type(steps).items()
    ]
    tables.show(["type", "tensors", "weights", "size"], rows, right={"tensors", "weights", "size"})
    bits = 8 * sum(step.size for step in steps) / total
    print(f"\n{amount(old_size)} becomes {amount(new_size)}: {bits:.2f} bits a weight.", flush=True)


def _surprises(steps: list[Conversion], recipe: Recipe, name: str) -> Iterator[str]:
    main = next(iter(_by_type(steps)))
    if name == "MXFP4_MOE" and "MXFP4" not in _by_type(steps):
        yield f"MXFP4_MOE makes only experts MXFP4. This model has none, so it is plain {main}"
    elif main.startswith("Q") and "_K" in name and "_K" not in main and not recipe.tensor_types:
        yield f"most weights become {main}: {name} needs rows that divide by 256"
    for pattern, kind in recipe.tensor_types:
        if not any(re.search(pattern, step.name) and step.new == kind for step in steps):
            yield f"--tensor-type {pattern}={kind.name} gives no tensor that type"
