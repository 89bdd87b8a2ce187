"""Measure prompt and generation speed by device and depth, in llama-bench's table."""

import json
from typing import Annotated, Literal

from slotwise import models
from slotwise.cli import arguments, notes
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from slotwise.core.settings.engine import Context, Rope
from slotwise.core.settings.flag import Count, Flag, Listed, Positive, Section, meaning
from slotwise.core.settings.loading import Devices, Source
from slotwise.core.settings.serving import Logs


class Tests(Section):
    """Tests"""

    n_prompt: Annotated[Listed[Count], Flag("Prompt lengths; 0 is none.", "-p")] = (512,)
    n_gen: Annotated[Listed[Count], Flag("Tokens to generate; 0 is none.", "-n")] = (128,)
    n_depth: Annotated[Listed[Count], Flag("Tokens already in the context.", "-d")] = (0,)
    repetitions: Annotated[Positive, Flag("Runs of each test.", "-r")] = 5
    device: Annotated[
        Listed[str] | None,
        Flag("Devices to compare, as in CUDA0,Vulkan0,none. CUDA0/CUDA1 uses both.", "-dev"),
    ] = None
    output: Annotated[
        Literal["md", "json", "jsonl"], meaning(markdown="md"), Flag("The format.", "-o")
    ] = "md"


class Flags(Tests, Source, Devices, Context, Rope, Logs):
    """All that `bench` reads."""


def run(words: list[str]) -> int:
    flags = arguments.read(Flags, words, "bench")
    arguments.note_unused(flags, notes.SERVING, "on a benchmark")

    from slotwise.cli import speed_table  # loads the library
    from slotwise.models.speed import every_test

    if not (tests := every_test(flags.n_prompt, flags.n_gen, flags.n_depth)):
        raise StartupError("-p, -n and -d leave nothing to measure")
    given = Settings.of(flags)
    choices = [tuple(names.split("/")) for names in flags.device or ()]
    contenders = [given.model_copy(update={"device": names}) for names in choices] or [given]
    rows = speed_table.rows(models.locate(given), contenders, tests, flags.repetitions)
    if flags.output == "json":
        print(json.dumps(list(rows), indent=2))
    else:
        for line in map(json.dumps, rows) if flags.output == "jsonl" else speed_table.lines(rows):
            print(line, flush=True)
    return 0
