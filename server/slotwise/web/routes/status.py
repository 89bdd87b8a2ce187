"""Routes that describe the server. None waits for a step, or wakes a sleeping model."""

from importlib.metadata import version

from fastapi import Request, Response
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from slotwise.core.errors import RequestError
from slotwise.core.images import MARKER
from slotwise.core.messages import Json
from slotwise.protocols.reports import generation_settings
from slotwise.web.metrics import OneModel
from slotwise.web.replies import JsonResponse
from slotwise.web.routes.models import STARTED
from slotwise.web.routing import Router, described_model, named_model
from slotwise.web.served_model import ServedModel
from slotwise.web.state import AppState

router, public = Router(), Router(public=True)


@public.on("GET", "/health", "/v1/health")
async def health(request: Request) -> Response:
    """Check readiness"""
    if not AppState.of(request).registry.is_router:
        model = named_model(request)
        if model.status in ("loaded", "unloaded") and model.engine.state != "ready":
            raise RequestError(f"The engine is {model.engine.state}", status=503)
        if model.failure:  # its cause may name paths, and this route needs no key
            raise RequestError("The model could not be loaded again; the log says why", status=503)
    return JsonResponse({"status": "ok"})


@router.on("GET", "/metrics")
async def metrics(request: Request, model: str = "") -> Response:
    """Prometheus metrics"""
    state = AppState.of(request)
    label = named_model(request).label if model or not state.registry.is_router else ""
    if not state.settings.metrics:
        raise RequestError("/metrics was turned off with --no-metrics", status=501)
    text = generate_latest(OneModel(state.metrics, label) if label else state.metrics.registry)
    headers = {"process-start-time-unix": f"{STARTED}"}
    return Response(text, headers=headers, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.on("GET", "/props")
async def props(request: Request, model: str = "") -> Response:
    """Show the settings in force"""
    state = AppState.of(request)
    settings, registry = state.settings, state.registry
    server = {
        "endpoint_slots": settings.slots,
        "endpoint_props": False,
        "endpoint_metrics": settings.metrics,
        "ui": settings.ui,
        "build_info": f"slotwise-{version('slotwise')}",
    }
    if model or not registry.is_router:
        return JsonResponse(_model_props(await described_model(request)) | server)
    default = registry.find(None) if registry.models else None
    n_ctx = default.bounds.n_ctx if default else 0
    routing = {
        "role": "router",
        "max_instances": settings.models_max,
        "models_autoload": settings.models_autoload,
        "model_alias": default.name if default else "none",
        "model_path": "none",
        "default_generation_settings": {"params": {}, "n_ctx": n_ctx},
    }
    return JsonResponse(routing | server)


def _model_props(model: ServedModel) -> Json:
    engine, chat = model.engine, model.preprocessor.chat
    serving, vocabulary = model.preprocessor.serving, model.preprocessor.vocabulary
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
        "modalities": {"vision": model.has_vision, "video": False, "audio": False},
        "media_marker": MARKER,
        "chat_template": chat.template_source,
        "chat_template_caps": chat.capabilities,
        "chat_format": chat.format.name,
        "bos_token": bos,
        "eos_token": eos,
        "is_sleeping": model.status != "loaded",
    }
