"""Download a model from the hub, or go on with a download that was cut short."""

from slotwise.cli import arguments
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from slotwise.core.settings.engine import Source, SpeculationSettings
from slotwise.core.settings.flag import flag, operand
from slotwise.core.settings.serving import Logs
from slotwise.models.resolve import located


class Flags(Source, SpeculationSettings, Logs):
    """What to download"""

    repos: tuple[str, ...] = operand(
        "[MODEL...]", "As for -hf: USER/MODEL[:QUANT], or an address on the hub.", (), repeat=True
    )
    mmproj_auto: bool = flag(True, "Fetch its projector too, if it has one.", off="--no-mmproj")


def run(words: list[str]) -> int:
    flags = arguments.read(Flags, words, "pull")
    if not (flags.repos or flags.hf_repo):
        raise StartupError("name a model, as in `slotwise pull USER/MODEL:Q4_K_M`")
    for repo in flags.repos or [flags.hf_repo]:
        settings, model = located(Settings.of(flags).model_copy(update={"hf_repo": repo}))
        for path in filter(None, [model, settings.spec_draft_model, settings.projector]):
            print(path, flush=True)
    return 0
