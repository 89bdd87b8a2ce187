"""Print the configuration for an agent: connect codex|opencode|claude|qwen|aider."""

import contextlib
import json
import re
import sys
from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple
from urllib.parse import quote

import httpx
from pydantic import Field

from slotwise.cli import arguments
from slotwise.cli.client import http_client
from slotwise.cli.options import suggestion
from slotwise.core.errors import StartupError
from slotwise.core.messages import Json
from slotwise.core.settings.flag import ApiKeys, Section, flag, operand
from slotwise.core.settings.serving import Http

Api = Literal["chat", "responses", "messages"]

KEY = "LLAMA_API_KEY"  # a key is never written out: each configuration names this variable
NO_KEY = "none"  # most agents refuse to start without one
_UNSAFE = re.compile(r"[^\w.:/+-]", re.ASCII)


class Flags(Section):
    """Connecting"""

    agent: str = operand("AGENT", "The agent to configure.", "")
    url: str | None = flag(None, "The running server; by default, this machine's.")
    port: Annotated[int, Field(ge=1, le=65535)] = flag(Http().port, "Its port, without --url.")
    api_key: ApiKeys = flag((), "Its key, which is not printed.", env=KEY, repeat=True)
    api: Api | None = flag(None, "The protocol, for an agent that speaks several.")
    model: str | None = flag(
        None, "The model, where the server has several; by default, the first.", "-m"
    )
    small_model: str | None = flag(None, "Another of its models, for titles and summaries.")


class ModelInfo(NamedTuple):
    name: str
    context: int
    has_vision: bool
    trained: int  # the context that it was trained on, or 0

    @property
    def max_output(self) -> int:
        """Agents keep this much of the context free for a reply."""
        return min(self.context // 4, 32_000)


class ServerInfo(NamedTuple):
    url: str
    model: ModelInfo
    small: ModelInfo | None
    has_key: bool
    api: Api


def run(words: list[str]) -> int:
    flags = arguments.read(Flags, words, "connect")
    name = flags.agent
    if name not in AGENTS:
        hint = suggestion(name, AGENTS)
        raise StartupError(f"name an agent: slotwise connect {'|'.join(AGENTS)}{hint}")
    configure, apis, min_context, has_small_model = AGENTS[name]
    if flags.api and flags.api not in apis:
        raise StartupError(f"--api {flags.api}: {name} speaks only {apis[0]}")
    if flags.small_model and not has_small_model:
        raise StartupError(f"--small-model: {name} has no setting for one")
    with http_client(flags.url or f"127.0.0.1:{flags.port}", flags.api_key) as http:
        server = _server_info(http, flags, flags.api or apis[0])
    config, advice = configure(server)
    if server.has_key:
        advice += f"\nThe key is read from {KEY}: export it before you start {name}."
    if server.model.context < min_context:
        advice += f"\nThe context of {server.model.context} tokens is small for {name}: "
        if 0 < server.model.trained < min_context:
            advice += f"this model was trained on {server.model.trained}, so choose another."
        else:
            advice += f"start the server with -c {min_context} or more."
    print(advice, file=sys.stderr)
    print(config if isinstance(config, str) else json.dumps(config, indent=2))
    return 0


def _server_info(http: httpx.Client, flags: Flags, api: Api) -> ServerInfo:
    url, has_key = str(http.base_url.copy_with(userinfo=b"")).rstrip("/"), bool(flags.api_key)
    try:
        response = http.get("/v1/models")
    except httpx.HTTPError as error:
        raise StartupError(f"no server at {url} ({error}): start one, or give --url") from None
    if response.status_code == 401:
        raise StartupError(f"{url} wants {'another' if has_key else 'a'} key: set {KEY}")
    if response.status_code == 503:
        raise StartupError(f"{url} is still loading its model")
    with contextlib.suppress(ValueError):
        match response.json():
            case {"data": [{"id": str(), "status": {"value": str()}}, *_]}:
                model = _routed(http, flags.model)
                small = _routed(http, flags.small_model) if flags.small_model else None
                return ServerInfo(quote(url, safe=":/[]%"), model, small, has_key, api)
            case {"data": [{"id": str(name), "meta": {"n_ctx": int(context)}} as entry, *_]}:
                if flags.small_model:
                    raise StartupError(f"--small-model: {url} has only one model")
                # Any model name is accepted, so it can lose what a shell or a config would act on.
                has_vision = "image" in entry.get("architecture", {}).get("input_modalities", ())
                model = ModelInfo(_UNSAFE.sub("-", name), context, has_vision, _trained(entry))
                return ServerInfo(quote(url, safe=":/[]%"), model, None, has_key, api)
    raise StartupError(f"{url}/v1/models (status {response.status_code}) is not slotwise's")


def _routed(http: httpx.Client, name: str | None) -> ModelInfo:
    """One of a router's models. Only a load tells its context, so this may take as long."""
    try:
        name = name or http.get("/props").json()["model_alias"]
        props = http.get("/props", params={"model": name}, timeout=None).json()
        if "error" in props:
            raise StartupError(props["error"]["message"])
        context = props["default_generation_settings"]["n_ctx"]
        entries = http.get("/v1/models").json()["data"]
        entry: Json = next((it for it in entries if it["id"] == props["model_alias"]), {})
    except (httpx.HTTPError, ValueError, KeyError) as error:
        raise StartupError(f"{http.base_url} did not describe its model: {error!r}") from None
    if _UNSAFE.search(str(name)):
        raise StartupError(f"an agent's configuration cannot hold the name {name!r}: use an alias")
    has_vision = bool(props.get("modalities", {}).get("vision"))
    return ModelInfo(str(name), int(context), has_vision, _trained(entry))


def _trained(entry: Json) -> int:
    return int(entry.get("meta", {}).get("n_ctx_train") or 0)


def _codex(server: ServerInfo) -> tuple[str, str]:
    config = f"""\
model = "{server.model.name}"
model_provider = "slotwise"
model_context_window = {server.model.context}
show_raw_agent_reasoning = true
web_search = "disabled"

[model_providers.slotwise]
name = "slotwise"
base_url = "{server.url}/v1"
wire_api = "responses"
"""
    if server.has_key:
        config += f'env_key = "{KEY}"'
    return config.strip(), "Put this at the top of ~/.codex/config.toml, then run codex."


def _opencode(server: ServerInfo) -> tuple[Json, str]:
    packages = {"chat": "openai-compatible", "responses": "openai", "messages": "anthropic"}
    key = f"{{env:{KEY}}}" if server.has_key else NO_KEY
    vision: Json = {
        "attachment": True,
        "modalities": {"input": ["text", "image"], "output": ["text"]},
    }
    models = {
        model.name: {"limit": {"context": model.context, "output": model.max_output}}
        | (vision if model.has_vision else {})
        for model in filter(None, [server.model, server.small])
    }
    provider = {
        "npm": f"@ai-sdk/{packages[server.api]}",
        "options": {"baseURL": f"{server.url}/v1", "apiKey": key},
        "models": models,
    }
    small = {"small_model": f"slotwise/{server.small.name}"} if server.small else {}
    return (
        {"model": f"slotwise/{server.model.name}", **small, "provider": {"slotwise": provider}},
        "Save this as opencode.json in your project or in ~/.config/opencode, then run opencode.",
    )


def _claude(server: ServerInfo) -> tuple[Json, str]:
    env = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_MODEL": server.model.name,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": (server.small or server.model).name,
        "ANTHROPIC_DEFAULT_SONNET_MODEL": server.model.name,
        "ANTHROPIC_DEFAULT_OPUS_MODEL": server.model.name,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.model.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(server.model.max_output),
    }
    helper = f"printenv {KEY}" if server.has_key else f"echo {NO_KEY}"
    permissions = {"deny": ["WebSearch"]}  # Anthropic's servers run that tool
    config = {"apiKeyHelper": helper, "env": env, "permissions": permissions}
    return config, "Save this as slotwise.json, then run: claude --settings slotwise.json"


def _qwen(server: ServerInfo) -> tuple[Json, str]:
    key = f"${KEY}" if server.has_key else NO_KEY
    auth = {"selectedType": "openai", "baseUrl": f"{server.url}/v1", "apiKey": key}
    name, context, has_vision, _ = server.model
    vision = {"modalities": {"image": True}} if has_vision else {}
    model = {"name": name, "generationConfig": {"contextWindowSize": context, **vision}}
    config = {"security": {"auth": auth}, "model": model}
    return config, "Merge this into ~/.qwen/settings.json, then run qwen."


def _aider(server: ServerInfo) -> tuple[Json, str]:
    key = f'"${KEY}"' if server.has_key else NO_KEY
    models = {
        f"openai/{model.name}": {
            "litellm_provider": "openai",
            "mode": "chat",
            "max_input_tokens": model.context,
            "max_output_tokens": model.max_output,
            "supports_vision": model.has_vision,
        }
        for model in filter(None, [server.model, server.small])
    }
    names = f"--model openai/{server.model.name}"
    if server.small:
        names += f" --weak-model openai/{server.small.name}"
    return (
        models,
        "Save this as .aider.model.metadata.json in your project, then run:\n"
        f"OPENAI_API_KEY={key} aider --openai-api-base '{server.url}/v1' {names}",
    )


class Agent(NamedTuple):
    configure: Callable[[ServerInfo], tuple[Json | str, str]]  # its config, and where that goes
    apis: tuple[Api, ...]  # the first is the default
    min_context: int  # with less, its own instructions leave little room for work
    has_small_model: bool = False


AGENTS = {
    "codex": Agent(_codex, ("responses",), 32_768),
    "opencode": Agent(_opencode, ("chat", "responses", "messages"), 32_768, has_small_model=True),
    "claude": Agent(_claude, ("messages",), 65_536, has_small_model=True),
    "qwen": Agent(_qwen, ("chat",), 65_536),
    "aider": Agent(_aider, ("chat",), 8_192, has_small_model=True),
}
