"""Builds the drafter that runs a context beside the model's."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from slotwise.backend.context import Context, ContextShape
from slotwise.backend.model import Model
from slotwise.core.errors import StartupError
from slotwise.core.settings import ModelSettings
from slotwise.decoding.assistant import AssistantDrafter
from slotwise.decoding.dflash import DFlash2Drafter, DFlashDrafter, DSparkDrafter
from slotwise.decoding.draft_model import ContextDrafter, ModelDrafter, MtpDrafter
from slotwise.decoding.eagle3 import Eagle3Drafter
from slotwise.models.layout import DraftConfig, draft_settings

_VOCABULARY_PADDING = 128  # tokens by which two models of one family may differ
_PLAIN: dict[str, Callable[[Context, Context, int], ContextDrafter]] = {
    "model": ModelDrafter,
    "mtp": MtpDrafter,
    "assistant": AssistantDrafter,
}
_READING_LAYERS: dict[str, Callable[[Context, Context, int, Sequence[int]], ContextDrafter]] = {
    "eagle3": Eagle3Drafter,
    "dflash": DFlashDrafter,
    "dflash2": DFlash2Drafter,
    "dspark": DSparkDrafter,
}


def build_drafter(
    settings: ModelSettings,
    drafts: DraftConfig,
    main: Context,
    shape: ContextShape,
    stack: ExitStack,
) -> ContextDrafter | None:
    if not (file := drafts.drafter):
        return None
    settings, model = draft_settings(settings, file), main.model
    if file.path:
        model = stack.enter_context(Model(file.path, settings, load_mtp=file.is_head))
    if file.stands_alone:
        _check_vocabulary(main.model, model)
    context = stack.enter_context(
        Context(model, settings, shape, file.is_head, main, takes_rows=file.takes_rows)
    )
    if file.kind in _PLAIN:
        return _PLAIN[file.kind](context, main, drafts.depth)
    return _READING_LAYERS[file.kind](context, main, drafts.depth, file.layers)


def _check_vocabulary(main: Model, draft: Model) -> None:
    ours, theirs = main.vocabulary, draft.vocabulary
    padding = 0 if ours.size == theirs.size else _VOCABULARY_PADDING
    shared = range(min(ours.size, theirs.size) - padding)
    differing = next((token for token in shared if ours.piece(token) != theirs.piece(token)), None)
    if abs(ours.size - theirs.size) > _VOCABULARY_PADDING:
        cause = f"it has {theirs.size} tokens and the model has {ours.size}"
    elif differing is not None:
        cause = f"token {differing} is {theirs.piece(differing)!r}, not {ours.piece(differing)!r}"
    else:
        return
    raise StartupError(f"the draft model's vocabulary does not match the model's: {cause}")
