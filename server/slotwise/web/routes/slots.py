"""GET /slots, and saving, restoring and erasing one."""

import re
from pathlib import Path
from typing import cast, get_args

from fastapi import Request, Response
from msgspec import Struct

from slotwise.core.errors import FieldError, RequestError
from slotwise.core.messages import Json
from slotwise.core.stats import Served, SlotStats
from slotwise.engine.messages import Action
from slotwise.web.replies import JsonResponse
from slotwise.web.routing import Body, ModelDep, Router, described_model
from slotwise.web.served_model import ServedModel
from slotwise.web.state import AppState, loaded

router = Router()

# No separator or control character, and no dot or space at either end.
_FILE_NAME = re.compile(r'(?![. ])[^\x00-\x1f\x7f-\x9f/\\:*?"<>|]+(?<![. ])')
_LONGEST_NAME = 200  # bytes; the file system's 255, less room for a temporary suffix


class SlotBody(Struct):
    filename: str | None = None
    model: str | None = None


@router.on("GET", "/slots")
async def slots(request: Request, model: str = "", fail_on_no_slot: str = "") -> Response:
    """Show what each slot is doing"""
    state = AppState.of(request)
    if not state.settings.slots:
        raise RequestError("/slots was turned off with --no-slots", status=501)
    if state.registry.is_router and not model:
        models = [each for each in state.registry.models.values() if each.status == "loaded"]
    else:
        models = [await described_model(request)]
    slots = [slot for each in models for slot in _slots_of(each)]
    if fail_on_no_slot and slots and all(slot["is_processing"] for slot in slots):
        raise RequestError("no slot available", status=503)
    return JsonResponse(slots)


def _slots_of(model: ServedModel) -> list[Json]:
    served, known = model.engine.served, {slot.id: slot for slot in model.engine.stats.slots}
    slots = (known.get(id) or SlotStats(id) for id in range(served.slots))
    named = {"model": model.label} if model.label else {}
    return [_describe(slot, served) | named for slot in slots]


def _describe(slot: SlotStats, served: Served) -> Json:
    described: Json = {
        "id": slot.id,
        "n_ctx": served.n_ctx,
        "speculative": bool(served.drafters),
        "is_processing": slot.job is not None,
    }
    if slot.job is None:
        return described
    next_token = {
        "has_next_token": True,
        "n_remain": slot.max_tokens - slot.generated_tokens,
        "n_decoded": slot.generated_tokens,
    }
    return described | {
        "id_task": slot.job,
        "n_prompt_tokens": slot.prompt_tokens,
        "n_prompt_tokens_cache": slot.cached_tokens,
        "n_prompt_tokens_processed": slot.computed_tokens,
        "next_token": [next_token],
    }


@router.on("POST", "/slots/{id_slot}")
async def act(
    request: Request, model: ModelDep, body: Body[SlotBody], id_slot: str, action: str = ""
) -> Response:
    """Save, restore or erase"""
    model.require("text")
    if id_slot not in map(str, range(model.bounds.slots)):
        raise FieldError("id_slot", f"slots run from 0 to {model.bounds.slots - 1}")
    if action not in get_args(Action):
        raise FieldError("action", "expected save, restore or erase")
    id, path = int(id_slot), Path() if action == "erase" else _file(model, body)
    async with loaded(request, model):
        report = await model.engine.slot_action(cast(Action, action), id, path)
    match action:
        case "erase":
            return JsonResponse({"id_slot": id, "n_erased": report.tokens})
        case "save":
            counts = {"n_saved": report.tokens, "n_written": report.bytes}
        case _:
            counts = {"n_restored": report.tokens, "n_read": report.bytes}
    timings = {f"{action}_ms": report.seconds * 1000}
    return JsonResponse({"id_slot": id, "filename": body.filename, **counts, "timings": timings})


def _file(model: ServedModel, body: SlotBody) -> Path:
    folder, name = model.settings.slot_save_path, body.filename or ""
    if folder is None:
        raise RequestError("start the server with --slot-save-path to use slot files", status=501)
    if not _FILE_NAME.fullmatch(name) or len(name.encode()) > _LONGEST_NAME:
        raise FieldError("filename", "expected a plain file name, with no folder")
    return folder / name
