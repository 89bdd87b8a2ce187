"""Lists in place of a setting's one value, as llama-bench takes them: `-fa 0,1 -ub 512,2048`."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence

from slotwise.cli.options import Option, flags
from slotwise.cli.sources import from_words
from slotwise.core.settings import Settings
from slotwise.core.settings.flag import Section

MODELS = ("model", "hf_repo")


def expand(model: type[Section], words: Sequence[str]) -> tuple[list[list[str]], list[str]]:
    """A command line for each combination, and the fields that differ between them."""
    table = flags(model)
    rest: list[str] = []
    axes: dict[str, list[str]] = {}
    for option, value, where in from_words(list(_joined(model, words)), table):
        if not option.takes_value:  # its value has been negated already, if its spelling asks
            value = int(value != table[where].negated)
        if isinstance(option, Option) and _can_vary(option, model):
            whole = os.path.exists(str(value))  # noqa: PTH110 (which raises no error)
            values = [value] if whole else str(value).split(",")
            axis = axes.setdefault("model" if option.field in MODELS else option.field, [])
            axis += [f"{where}={each}" for each in values]
        else:
            rest.append(f"{where}={value}")
    ordered = sorted(axes, key=lambda field: field != "model")
    lines = [[*rest, *choice] for choice in itertools.product(*map(axes.__getitem__, ordered))]
    return lines, [field for field in ordered if len(axes[field]) > 1]


def _can_vary(option: Option, model: type[Section]) -> bool:
    is_list = ... in option.leaves
    is_setting = option.field in Settings.model_fields and option.field in model.model_fields
    return is_setting and option.info.repr and not is_list  # a secret has no repr


def _joined(model: type[Section], words: Sequence[str]) -> Iterator[str]:
    """llama-bench gives its switches values: `-mmp 0,1` becomes `-mmp=0 -mmp=1`."""
    table, rest = flags(model), list(words)
    while rest:
        word = rest.pop(0)
        is_switch = word in table and not table[word].option.takes_value
        if is_switch and rest and re.fullmatch("[01](,[01])*", rest[0]):
            yield from (f"{word}={value}" for value in rest.pop(0).split(","))
        else:
            yield word
