"""Delete downloaded models."""

from slotwise.cli import arguments
from slotwise.core.settings.flag import flag, operand
from slotwise.core.settings.serving import Logs
from slotwise.core.text import amount
from slotwise.models.names import Reference


class Flags(Logs):
    """What to delete"""

    repos: tuple[str, ...] = operand(
        "MODEL...", "USER/MODEL:QUANT, or USER/MODEL for all that `list` shows of it.", repeat=True
    )
    dry_run: bool = flag(False, "Only say what would go.", action=True)


def run(words: list[str]) -> int:
    flags = arguments.read(Flags, words, "rm")

    from slotwise.models import inventory  # which imports the hub's client

    # All names are looked up first, so that after a wrong one nothing is gone.
    found = [item for name in flags.repos for item in inventory.matching(Reference.parse(name))]
    sized = {(item.name, item.file, item.paths[0]): (item, amount(item.size)) for item in found}
    for item, size in sized.values():
        if not flags.dry_run:
            inventory.remove(item)
        what = f"{item.file} ({item.note})" if item.note else item.file
        print(f"{'Would remove' if flags.dry_run else 'Removed'} {item.name}: {what}, {size}")
    return 0
