"""What the server says once it is ready."""

import json
import logging
import shlex
import socket
from collections.abc import Sequence

from slotwise.core.catalogue import Kind
from slotwise.core.messages import Json
from slotwise.core.settings import ServerSettings
from slotwise.core.stats import Served
from slotwise.core.text import amount
from slotwise.web.served_model import ServedModel
from slotwise.web.sockets import address, is_local
from slotwise.web.state import AppState

log = logging.getLogger("slotwise")

_FIRST_REQUESTS: dict[Kind, tuple[str, Json]] = {
    "text": (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": "Hello"}], "stream": True},
    ),
    "embedding": ("/v1/embeddings", {"input": "Hello"}),
    "reranking": ("/v1/rerank", {"query": "Where?", "documents": ["At noon.", "In Oslo."]}),
}


def announce(state: AppState, sockets: Sequence[socket.socket]) -> None:
    settings, registry = state.settings, state.registry
    urls = [_url(settings, sock) for sock in sockets]
    facts = _router_facts(state) if registry.is_router else _model_facts(registry.find(None))
    kind: Kind = "text" if registry.is_router else registry.find(None).kind
    facts |= {"url": ", ".join(urls), "try": _curl(settings, sockets[0], urls[0], kind)}
    lines = "".join(f"\n{name:<9}{value}" for name, value in facts.items())
    log.info("ready%s", lines, extra={"fields": facts, "multiline": True})


def warn_if_open(settings: ServerSettings, sockets: Sequence[socket.socket]) -> None:
    exposed = [address(sock) for sock in sockets if not is_local(sock)]
    if exposed and not settings.api_keys():
        log.warning("anyone who can reach %s can use this server: set --api-key", exposed[0])


def _model_facts(model: ServedModel) -> dict[str, str]:
    served, chat = model.engine.served, model.preprocessor.chat
    scaled = zip(served.adapters, model.adapter_scales, strict=True)
    adapters = ", ".join(f"{file.path} at {scale:g}" for file, scale in scaled)
    facts = {
        "model": f"{model.name} ({served.description}, {amount(served.size_bytes)})",
        "device": ", ".join(served.devices),
        "context": _context(served),
    }
    if model.kind != "text":
        return facts
    return facts | {
        "slots": f"{served.slots}",
        "template": f"{chat.template_name}, format {chat.format.name}",
        "cache": _cache(served),
        "drafts": ", ".join(served.drafters) or "none",
        **({"images": str(model.settings.projector)} if model.has_vision else {}),
        **({"adapters": adapters} if adapters else {}),
    }


def _router_facts(state: AppState) -> dict[str, str]:
    most, autoload = state.settings.models_max, state.settings.models_autoload
    room = f"up to {most} at once" if most else "as many as fit"
    return {
        "models": ", ".join(state.registry.models) or "none",
        "loading": f"{room}, {'on first use' if autoload else 'by POST /models/load'}",
    }


def _url(settings: ServerSettings, sock: socket.socket) -> str:
    scheme = "https" if settings.ssl_cert_file else "http"
    host = "localhost" if sock.family == socket.AF_UNIX else address(sock)
    return f"{scheme}://{host}{settings.path_prefix}"


def _curl(settings: ServerSettings, sock: socket.socket, url: str, kind: Kind) -> str:
    url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    path, body = _FIRST_REQUESTS[kind]
    words = ["curl", shlex.quote(url + path)]
    if sock.family == socket.AF_UNIX:
        words += ["--unix-socket", shlex.quote(address(sock))]
    if settings.api_keys():
        words += ["-H", '"Authorization: Bearer $KEY"']
    return " ".join([*words, "-d", shlex.quote(json.dumps(body))])


def _context(served: Served) -> str:
    whole = f" of a KV cache of {served.pool_tokens}" if served.pool_tokens != served.n_ctx else ""
    return f"{served.n_ctx} tokens{whole} (trained on {served.n_ctx_train}), {served.memory}"


def _cache(served: Served) -> str:
    unlimited = served.cache_ram_bytes < 0
    ram = "unlimited RAM" if unlimited else f"{amount(served.cache_ram_bytes)} of RAM"
    if not served.cache_folder:
        return f"{ram}, no disk"
    return f"{ram}, {amount(served.cache_disk_bytes)} in {served.cache_folder}"
