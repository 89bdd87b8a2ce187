"""Show the prompt cache on disk by model, or empty it."""

import time
from collections import defaultdict
from typing import Literal

from slotwise.cache.inventory import StoredFile, stored
from slotwise.cli import arguments, tables
from slotwise.core.errors import StartupError
from slotwise.core.files import cache_home, remove_leftovers
from slotwise.core.settings.flag import FilePath, flag, operand
from slotwise.core.settings.serving import Logs
from slotwise.core.text import amount


class Flags(Logs):
    """The cache"""

    action: Literal["show", "clear"] = operand("[ACTION]", "What to do with it.", "show")
    name: str = operand("[NAME]", "Only the models with this in their file's name.", "")
    cache_dir: FilePath | None = flag(None, "The folder, if the server is given another.")


def run(words: list[str]) -> int:
    flags = arguments.read(Flags, words, "cache")
    folder = flags.cache_dir or cache_home() / "prompts"
    try:
        files = [f for f in stored(folder) if flags.name.lower() in f.model.lower()]
        if flags.action == "clear":
            for file in files:
                file.path.unlink(missing_ok=True)
            remove_leftovers(folder)
    except OSError as error:
        raise StartupError(f"cannot use {error.filename}: {error.strerror}") from None
    total = f"{amount(sum(file.size for file in files))} of prompts"
    if flags.action == "clear":
        print(f"Removed {total} from {folder}. A running server keeps those in its memory.")
        return 0
    if files:
        _show(files)
    print(f"{total} in {folder}.")
    return 0


def _show(files: list[StoredFile]) -> None:
    by_model = defaultdict(list)
    for file in sorted(files, key=lambda file: -file.modified):
        by_model[file.model or "(not recorded)"].append(file)
    rows = [
        (
            model,
            amount(sum(file.size for file in own)),
            f"{sum(file.tokens for file in own):,}",
            time.strftime("%Y-%m-%d %H:%M", time.localtime(own[0].modified)),
        )
        for model, own in by_model.items()
    ]
    tables.show(["model", "size", "tokens", "last used"], rows, right={"size", "tokens"})
    print()
