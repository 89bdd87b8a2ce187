"""Show the downloaded models, with their sizes."""

from slotwise.cli import arguments, tables
from slotwise.core.settings.serving import Logs
from slotwise.core.text import amount


class Flags(Logs):
    """All that `list` reads."""


def run(words: list[str]) -> int:
    arguments.read(Flags, words, "list")

    from slotwise.models import inventory  # which imports the hub's client

    items = inventory.everything()
    rows = [(str(item.name), amount(item.size), item.file, item.note) for item in items]
    if rows:
        tables.show(["model", "size", "file", ""], rows, right={"size"})
        print(f"\n{amount(sum(item.size for item in items))} in all.")
    else:
        print("No model has been downloaded. `slotwise pull USER/MODEL` fetches one.")
    return 0
