"""GET /slots, and saving, restoring and erasing one."""

import re
from pathlib import Path

from msgspec import Struct

from slotwise.core.errors import RequestError
from slotwise.core.messages import Json
from slotwise.core.stats import Served, SlotStats
from slotwise.web.route import Call, Route

# No separator or control character, and no dot or space at either end.
_FILE_NAME = re.compile(r'(?![. ])[^\x00-\x1f\x7f-\x9f/\\:*?"<>|]+(?<![. ])')
_LONGEST_NAME = 200  # bytes; the file system's 255, less room for a temporary suffix


class SlotBody(Struct):
    filename: str | None = None


def routes() -> list[Route]:
    return [
        Route("GET", ("/slots",), "Show what each slot is doing", _listing),
        Route("POST", ("/slots/{id_slot}",), "Save, restore or erase", _act, SlotBody),
    ]


async def _listing(call: Call[None]) -> list[Json]:
    if not call.service.settings.slots:
        raise RequestError("/slots was turned off with --no-slots", status=501)
    engine = call.service.engine
    known = {slot.id: slot for slot in engine.stats.slots}
    slots = [known.get(id) or SlotStats(id) for id in range(engine.served.slots)]
    full = all(slot.job is not None for slot in slots)
    if full and call.request.query_params.get("fail_on_no_slot"):
        raise RequestError("no slot available", status=503)
    return [_describe(slot, engine.served) for slot in slots]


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


async def _act(call: Call[SlotBody]) -> Json:
    engine = call.service.engine
    given = call.request.path_params["id_slot"]
    if given not in map(str, range(engine.served.slots)):
        message = f"id_slot: slots run from 0 to {engine.served.slots - 1}"
        raise RequestError(message, param="id_slot")
    id, action = int(given), call.request.query_params.get("action")
    match action:
        case "erase":
            return {"id_slot": id, "n_erased": (await engine.erase_slot(id)).tokens}
        case "save":
            report = await engine.save_slot(id, _file(call))
            counts = {"n_saved": report.tokens, "n_written": report.bytes}
        case "restore":
            report = await engine.restore_slot(id, _file(call))
            counts = {"n_restored": report.tokens, "n_read": report.bytes}
        case _:
            raise RequestError("action: expected save, restore or erase", param="action")
    timings = {f"{action}_ms": report.seconds * 1000}
    return {"id_slot": id, "filename": call.body.filename, **counts, "timings": timings}


def _file(call: Call[SlotBody]) -> Path:
    folder, name = call.service.settings.slot_save_path, call.body.filename or ""
    if folder is None:
        raise RequestError("start the server with --slot-save-path to use slot files", status=501)
    if not _FILE_NAME.fullmatch(name) or len(name.encode()) > _LONGEST_NAME:
        raise RequestError("filename: expected a plain file name, with no folder", param="filename")
    return folder / name
