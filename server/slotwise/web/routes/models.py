"""Listing the models and their adapters, and a router's routes to load and unload one."""

import time

from fastapi import Request, Response
from msgspec import Struct

from slotwise.core.errors import FieldError, RequestError, StartupError
from slotwise.core.messages import Json
from slotwise.core.settings.flag import NO
from slotwise.protocols.adapters import AdapterScale, scales
from slotwise.web.access_log import record_of
from slotwise.web.replies import JsonResponse
from slotwise.web.routing import Body, Router, described_model, named_model
from slotwise.web.served_model import ServedModel
from slotwise.web.state import AppState

router, loading = Router(), Router()

STARTED = int(time.time())
_CAPABILITIES = {"text": "completion", "embedding": "embedding", "reranking": "rerank"}


class NameBody(Struct):
    model: str


@router.on("GET", "/v1/models", "/models")
async def models(request: Request, reload: str = "0") -> Response:
    """List the models"""
    registry = AppState.of(request).registry
    if reload and reload.lower() not in NO:
        try:
            await registry.reload()
        except StartupError as error:
            raise RequestError(f"the models stay as they were: {error}", status=500) from None
    listed = list(registry.models.values()) if registry.is_router else [named_model(request)]
    # llama-server adds this list for clients that were written for Ollama.
    brief = [
        {"name": it.name, "model": it.name, "capabilities": _capabilities(it)} for it in listed
    ]
    return JsonResponse({"object": "list", "data": list(map(_describe, listed)), "models": brief})


@router.on("GET", "/v1/models/{name:path}")
async def one_model(request: Request, name: str) -> Response:
    """Describe a model"""
    registry = AppState.of(request).registry
    model = registry.find(name, status=404) if registry.is_router else named_model(request)
    return JsonResponse(_describe(model))


@router.on("GET", "/lora-adapters")
async def list_adapters(request: Request) -> Response:
    """List the LoRA adapters"""
    model = await described_model(request)
    files = enumerate(model.engine.served.adapters)
    return JsonResponse(
        [
            {"id": id, "path": file.path, "scale": model.adapter_scales[id]}
            | {"task_name": file.task_name, "prompt_prefix": file.prompt_prefix}
            for id, file in files
        ]
    )


@router.on("POST", "/lora-adapters")
async def set_scales(request: Request, body: Body[list[AdapterScale]]) -> Response:
    """Set their default scales"""
    model = named_model(request)
    model.adapter_scales = scales(body, len(model.adapter_scales))
    return JsonResponse({"success": True})


@loading.on("POST", "/models/load")
async def load(request: Request, body: Body[NameBody]) -> Response:
    """Start to load a model"""
    model = _find(request, body, status=404)
    if model.status in ("loading", "loaded"):
        raise FieldError("model", f"{model.name} is already running")
    AppState.of(request).registry.load(model)
    return JsonResponse({"success": True})


@loading.on("POST", "/models/unload")
async def unload(request: Request, body: Body[NameBody]) -> Response:
    """Unload a model, and keep its prompt cache"""
    model = _find(request, body, status=400)
    if model.status == "unloaded":
        raise FieldError("model", f"{model.name} is not running")
    await AppState.of(request).registry.unload(model)
    return JsonResponse({"success": True})


def _find(request: Request, body: NameBody, status: int) -> ServedModel:
    if not body.model:
        raise FieldError("model", "expected a name")
    model = AppState.of(request).registry.find(body.model, status=status)
    record_of(request.scope).model = model.label
    return model


def _capabilities(model: ServedModel) -> list[str]:
    return [_CAPABILITIES[model.kind], *(["multimodal"] if model.has_vision else [])]


def _describe(model: ServedModel) -> Json:
    inputs = ["text", "image"] if model.has_vision else ["text"]
    entry: Json = {
        "id": model.name,
        "object": "model",
        "created": STARTED,
        "owned_by": "slotwise",
        "aliases": model.settings.alias or [model.name],
        "tags": model.settings.tags,
        "architecture": {"input_modalities": inputs, "output_modalities": ["text"]},
    }
    if model.engine.file:
        served = model.engine.served
        entry["meta"] = {
            "n_vocab": model.n_vocab,
            "n_ctx": served.n_ctx,
            "n_ctx_train": served.n_ctx_train,
            "n_embd": served.n_embd,
            "n_params": served.n_params,
            "size": served.size_bytes,
        }
    if model.label:
        has_failed = model.failure and model.status != "loading"
        failure = {"failed": True, "error": model.failure} if has_failed else {}
        entry["status"] = {"value": model.status, **failure}
        entry |= {"source": model.spec.source, "context_length": model.n_ctx_train}
    return entry
