"""Strip a model's MTP head, or graft another model's onto it."""

import logging
from pathlib import Path
from typing import Literal

from slotwise.cli import arguments
from slotwise.core.errors import StartupError
from slotwise.core.files import read_text
from slotwise.core.settings import Settings
from slotwise.core.settings.engine import Threads
from slotwise.core.settings.flag import FilePath, flag, operand
from slotwise.core.settings.serving import Logs
from slotwise.core.text import amount
from slotwise.models import mtp, rewrite

log = logging.getLogger(__name__)

OPERANDS = {"strip": ["IN", "OUT"], "graft": ["IN", "DONOR", "OUT"]}
WORTH_DRAFTING = 0.3  # the share of right guesses


class Flags(Logs):
    """The head"""

    action: Literal["strip", "graft"] = operand("strip|graft", "What to do.")
    files: tuple[FilePath, ...] = operand(
        "IN [DONOR] OUT",
        "The model; for a graft, a model with a head or a head's own file; and the file to write.",
        repeat=True,
    )
    file: FilePath | None = flag(None, "A text to try the grafted head on.", "-f")
    measure: bool = flag(True, "Try the grafted head, on the CPU.")
    threads: Threads = flag(None, "CPU threads; by default, one per core.", "-t")


def run(words: list[str]) -> int:
    flags = arguments.read(Flags, words, "mtp")
    if len(flags.files) != len(OPERANDS[flags.action]):
        raise StartupError(
            f"write `slotwise mtp {' '.join([flags.action, *OPERANDS[flags.action]])}`"
        )
    source, target = flags.files[0], flags.files[-1]
    rewrite.check_target(target)
    model = rewrite.read(source)
    if not mtp.has_trunk(model):
        raise StartupError(f"{source} is not a whole model")
    if flags.action == "graft":
        _graft(flags, model, rewrite.read(flags.files[1]), target)
        return 0
    arguments.note_unused(flags, ["file", "measure", "threads"], "on a strip")
    if not mtp.heads(model):
        raise StartupError(f"{source} has no MTP head")
    rewrite.write(stripped := mtp.strip(model), target)
    print(f"Wrote {target}: {amount(stripped.size)}, {amount(model.size - stripped.size)} less.")
    return 0


def _graft(flags: Flags, model: rewrite.Gguf, donor: rewrite.Gguf, target: Path) -> None:
    text, settings = read_text(flags.file) if flags.file else mtp.SAMPLE, Settings.of(flags)
    if not text.strip():
        raise StartupError(f"{flags.file} has no text")
    mtp.check_shapes(grafted := mtp.graft(model, donor), settings)
    rewrite.write(grafted, target)
    replaced = ", with the donor's head in place of its own" if mtp.heads(model) else ""
    print(f"Wrote {target}: {amount(grafted.size)}{replaced}.", flush=True)
    if not flags.measure:
        arguments.note_unused(flags, ["file"], "with --no-measure")
        return
    right, total = mtp.accuracy(target, settings, text)
    print(
        f"The head guesses the model's next token {right} of {total} times ({right / total:.0%})."
    )
    if right < WORTH_DRAFTING * total:
        log.warning(
            "its drafts will hardly pay; take the head of the model that this was tuned from"
        )
