"""Routes that describe the server. None waits for the worker or wakes it."""

import time

from fastapi import Request, Response
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from slotwise.core.errors import RequestError
from slotwise.core.messages import Json
from slotwise.protocols.reports import generation_settings
from slotwise.web.replies import JsonResponse
from slotwise.web.routing import ModelDep, Router
from slotwise.web.state import AppState, ServedModel

router, public = Router(), Router(public=True)

_STARTED = int(time.time())


@public.on("GET", "/health", "/v1/health")
async def health(model: ModelDep) -> Response:
    """Check readiness"""
    if model.engine.state not in ("ready", "sleeping"):
        raise RequestError(f"The engine is {model.engine.state}", status=503)
    if model.engine.wake_failure:  # its cause may name paths, and this route needs no key
        raise RequestError("The model could not be loaded again; the log says why", status=503)
    return JsonResponse({"status": "ok"})


@router.on("GET", "/metrics")
async def metrics(request: Request, _: ModelDep) -> Response:
    """Prometheus metrics"""
    state = AppState.of(request)
    if not state.settings.metrics:
        raise RequestError("/metrics was turned off with --no-metrics", status=501)
    text = generate_latest(state.metrics.registry)
    headers = {"process-start-time-unix": f"{_STARTED}"}
    return Response(text, headers=headers, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.on("GET", "/v1/models", "/models")
async def models(model: ModelDep) -> Response:
    """List the model"""
    entry = _describe(model)
    # llama-server adds this list for clients that were written for Ollama.
    brief = {"name": entry["id"], "model": entry["id"], "capabilities": ["completion"]}
    return JsonResponse({"object": "list", "data": [entry], "models": [brief]})


@router.on("GET", "/v1/models/{name:path}")
async def one_model(model: ModelDep, name: str) -> Response:
    """Describe the model, which goes by any name"""
    return JsonResponse(_describe(model))


def _describe(model: ServedModel) -> Json:
    settings, served, serving = model.settings, model.engine.served, model.preprocessor.serving
    return {
        "id": serving.model,
        "object": "model",
        "created": _STARTED,
        "owned_by": "slotwise",
        "aliases": settings.alias or [serving.model],
        "tags": settings.tags,
        "architecture": {"input_modalities": ["text"], "output_modalities": ["text"]},
        "meta": {
            "n_vocab": serving.vocabulary.size,
            "n_ctx": served.n_ctx,
            "n_ctx_train": served.n_ctx_train,
            "n_embd": served.n_embd,
            "n_params": served.n_params,
            "size": served.size_bytes,
        },
    }


@router.on("GET", "/props")
async def props(request: Request, model: ModelDep) -> Response:
    """Show the settings in force"""
    settings, engine, chat = AppState.of(request).settings, model.engine, model.preprocessor.chat
    serving, vocabulary = model.preprocessor.serving, model.preprocessor.vocabulary
    bos, eos = (
        "" if t is None else vocabulary.detokenize([t]) for t in (vocabulary.bos, vocabulary.eos)
    )
    props = {
        "default_generation_settings": {
            "params": generation_settings(serving.sampling, serving.options),
            "n_ctx": engine.served.n_ctx,
        },
        "total_slots": engine.served.slots,
        "model_alias": serving.model,
        "model_path": str(model.path),
        "modalities": {"vision": False, "video": False, "audio": False},
        "endpoint_slots": settings.slots,
        "endpoint_props": False,
        "endpoint_metrics": settings.metrics,
        "ui": settings.ui,
        "chat_template": chat.template_source,
        "chat_template_caps": chat.capabilities,
        "chat_format": chat.format.name,
        "bos_token": bos,
        "eos_token": eos,
        "build_info": serving.build,
        "is_sleeping": engine.state == "sleeping",
    }
    return JsonResponse(props)
