"""Routes that describe the server. None waits for the worker or wakes it."""

import time

from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import Response

from slotwise.core.errors import RequestError
from slotwise.core.messages import Json
from slotwise.protocols.reports import generation_settings
from slotwise.web.route import Call, Route

_STARTED = int(time.time())


def routes() -> list[Route]:
    return [
        Route("GET", ("/health", "/v1/health"), "Check readiness", _health, public=True),
        Route("GET", ("/v1/models", "/models"), "List the model", _models),
        Route("GET", ("/v1/models/{name:path}",), "Describe the model", _model),
        Route("GET", ("/props",), "Show the settings in force", _props),
        Route("GET", ("/metrics",), "Prometheus metrics", _metrics),
    ]


async def _health(call: Call[None]) -> Json:
    call.service.require_loaded()
    state = call.service.engine.state
    if state not in ("ready", "sleeping"):
        raise RequestError(f"The engine is {state}", status=503)
    return {"status": "ok"}


async def _metrics(call: Call[None]) -> Response:
    if not call.service.settings.metrics:
        raise RequestError("/metrics was turned off with --no-metrics", status=501)
    text = generate_latest(call.service.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _model(call: Call[None]) -> Json:
    """The one model, which goes by any name."""
    settings, served = call.service.settings, call.service.engine.served
    serving = call.service.model.serving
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


async def _models(call: Call[None]) -> Json:
    entry = await _model(call)
    # llama-server adds this list for clients that were written for Ollama.
    brief = {"name": entry["id"], "model": entry["id"], "capabilities": ["completion"]}
    return {"object": "list", "data": [entry], "models": [brief]}


async def _props(call: Call[None]) -> Json:
    settings, engine, model = call.service.settings, call.service.engine, call.service.model
    serving, vocabulary = model.serving, model.vocabulary
    bos, eos = (
        "" if t is None else vocabulary.detokenize([t]) for t in (vocabulary.bos, vocabulary.eos)
    )
    return {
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
        "chat_template": model.chat.template_source,
        "chat_template_caps": model.chat.capabilities,
        "chat_format": model.chat.format.name,
        "bos_token": bos,
        "eos_token": eos,
        "build_info": serving.build,
        "is_sleeping": engine.state == "sleeping",
    }
