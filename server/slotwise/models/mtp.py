"""Take a model's MTP head off, put another model's on, and see how well a head guesses.

With N layers in the trunk, the head is every tensor of layer N and above.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np

from slotwise.backend.context import BatchItem, Context, ContextShape
from slotwise.backend.model import Model
from slotwise.core.errors import StartupError
from slotwise.core.metadata import hyperparameter
from slotwise.core.settings import ModelSettings
from slotwise.models import rewrite
from slotwise.models.rewrite import Gguf, Tensor

SAMPLE = '''\
A lighthouse keeper had three duties: to light the lamp at dusk, to keep the glass clean, and to \
write down the weather. Most lights are automatic now, but the records that the keepers left are \
still used by people who study how the climate has changed over the last two hundred years.

Here is a Python function that finds the warmest day in such a record:

```python
def warmest_day(records):
    """Return the date with the highest temperature, or None if there are no records."""
    if not records:
        return None
    best = max(records, key=lambda record: record["temperature"])
    return best["date"]
```

The function looks at each record once, so its running time grows in proportion to the length of \
the list. If two days are equally warm, it returns the one that comes first.
'''
LONGEST_SAMPLE, BATCH = 2048, 64  # tokens
# Mapped weights cost no memory that the system cannot take back.
MAPPED = {"device": ("none",), "repack": False, "load_mode": "mmap"}


def heads(model: Gguf) -> int:
    return int(hyperparameter(model.metadata, "nextn_predict_layers", 0))


def strip(model: Gguf) -> Gguf:
    trunk = _trunk(model)
    tensors = {name: tensor for name, tensor in model.tensors.items() if _layer(name) < trunk}
    values: dict[str, Any] = {key: each[:trunk] for key, each in _by_layer(model).items()}
    values[f"{model.architecture}.block_count"] = trunk
    values[f"{model.architecture}.nextn_predict_layers"] = None
    return model._replace(tensors=tensors).with_values(values)


def graft(model: Gguf, donor: Gguf) -> Gguf:
    """A head that the model has is replaced."""
    if model.architecture != donor.architecture:
        raise StartupError(f"a head of {donor.architecture} does not fit {model.architecture}")
    if not any(".nextn." in name for name in donor.tensors) or not heads(donor):
        raise StartupError("the donor has no MTP head")
    model, added = strip(model), heads(donor)
    values: dict[str, Any] = {
        f"{model.architecture}.block_count": _trunk(model) + added,
        f"{model.architecture}.nextn_predict_layers": added,
    }
    for key, each in _by_layer(model).items():
        theirs = donor.metadata.get(key, False if isinstance(each[0], bool) else each[-1])
        if key in _by_layer(donor):
            values[key] = each + theirs[-added:]
        elif not isinstance(theirs, tuple):  # a shorter list is of the trunk alone
            values[key] = each + (theirs,) * added
    tensors = model.tensors | _head(donor, _trunk(model))
    return model._replace(tensors=tensors).with_values(values)


def check_shapes(model: Gguf, settings: ModelSettings) -> None:
    """llama.cpp knows which tensors each architecture's head has, and their shapes."""
    with rewrite.hollow(model) as path:
        try:
            Model(path, settings.model_copy(update=MAPPED), load_mtp=True, no_alloc=True).close()
        except StartupError as error:
            cause = str(error).removeprefix(f"cannot load {path}: ")
            raise StartupError(f"the head does not fit: {cause}") from None


def accuracy(path: Path, settings: ModelSettings, text: str) -> tuple[int, int]:
    """How often the head guesses the token that the model itself would choose, and of how many."""
    settings = settings.model_copy(update=MAPPED)
    shape = ContextShape(LONGEST_SAMPLE, sequences=1, outputs=BATCH, ubatch=BATCH)
    with (
        Model(path, settings, load_mtp=True) as model,
        Context(model, settings, shape) as main,
        Context(model, settings, shape, mtp=True) as head,
    ):
        main.keep_hidden()
        tokens = model.vocabulary.tokenize(text, add_special=True)[:LONGEST_SAMPLE]
        rows, right = np.zeros((1, head.input_width), np.float32), 0
        for start in range(0, len(tokens), BATCH):
            chunk = tokens[start : start + BATCH]
            batch = [BatchItem(0, start, chunk, outputs=len(chunk))]
            chosen = main.decode(batch).argmax(axis=1)
            # The head reads each token with the hidden row of the position before.
            rows = np.concatenate([rows[-1:], main.hidden()])
            right += int((head.decode(batch, rows[:-1]).argmax(axis=1) == chosen).sum())
    return right, len(tokens)


def has_trunk(model: Gguf) -> bool:
    return any(_layer(name) == 0 for name in model.tensors) and _trunk(model) > 0


def _head(donor: Gguf, first_layer: int) -> dict[str, Tensor]:
    shift = first_layer - _trunk(donor)
    return {
        f"blk.{_layer(name) + shift}.{name.split('.', 2)[2]}": tensor
        for name, tensor in donor.tensors.items()
        if _layer(name) >= _trunk(donor)
    }


def _trunk(model: Gguf) -> int:
    return int(hyperparameter(model.metadata, "block_count", 0)) - heads(model)


def _layer(name: str) -> int:
    match = re.match(r"blk\.(\d{1,9})\.", name)
    return int(match[1]) if match else -1


def _by_layer(model: Gguf) -> dict[str, tuple[Any, ...]]:
    """The lists with a number for each layer, which llama.cpp refuses at any other length."""
    return {
        key: value
        for key, value in model.metadata.items()
        if key.startswith(f"{model.architecture}.") and not key.endswith(".dimension_sections")
        if isinstance(value, tuple) and len(value) == _trunk(model) + heads(model)
        if value and None not in value
    }
