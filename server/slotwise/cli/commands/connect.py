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
from slotwise.core.settings.flag import ApiKeys, Section, flag
from slotwise.core.settings.serving import Http

Api = Literal["chat", "responses", "messages"]

KEY = "LLAMA_API_KEY"  # a key is never written out: each configuration names this variable
NO_KEY = "none"  # most agents refuse to start without one


class Flags(Section):
    """Connecting"""

    url: str | None = flag(None, "The running server; by default, this machine's.")
    port: Annotated[int, Field(ge=1, le=65535)] = flag(Http().port, "Its port, without --url.")
    api_key: ApiKeys = flag((), "Its key, which is not printed.", env=KEY, repeat=True)
    api: Api | None = flag(None, "The protocol, for an agent that speaks several.")


class ServerInfo(NamedTuple):
    url: str
    model: str
    context: int
    has_key: bool
    api: Api

    @property
    def max_output(self) -> int:
        """Agents keep this much of the context free for a reply."""
        return min(self.context // 4, 32_000)


def run(words: list[str]) -> int:
    name = ""
    if words and not words[0].startswith("-"):
        name, *words = words
    flags = arguments.read(Flags, words, "connect")
    if name not in AGENTS:
        hint = suggestion(name, AGENTS)
        raise StartupError(f"name an agent first: slotwise connect {'|'.join(AGENTS)}{hint}")
    configure, apis, min_context = AGENTS[name]
    if flags.api and flags.api not in apis:
        raise StartupError(f"--api {flags.api}: {name} speaks only {apis[0]}")
    with http_client(flags.url or f"127.0.0.1:{flags.port}", flags.api_key) as http:
        server = _server_info(http, flags.api or apis[0], has_key=bool(flags.api_key))
    config, advice = configure(server)
    if server.has_key:
        advice += f"\nThe key is read from {KEY}: export it before you start {name}."
    if server.context < min_context:
        advice += f"\nThe context of {server.context} tokens is small for {name}: "
        advice += f"start the server with -c {min_context} or more."
    print(advice, file=sys.stderr)
    print(config if isinstance(config, str) else json.dumps(config, indent=2))
    return 0


def _server_info(http: httpx.Client, api: Api, *, has_key: bool) -> ServerInfo:
    url = str(http.base_url.copy_with(userinfo=b"")).rstrip("/")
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
            case {"data": [{"id": str(name), "meta": {"n_ctx": int(context)}}, *_]}:
                # Any model name is accepted, so it can lose what a shell or a config would act on.
                name = re.sub(r"[^\w.:/+-]", "-", name, flags=re.ASCII)
                return ServerInfo(quote(url, safe=":/[]%"), name, context, has_key, api)
    raise StartupError(f"{url}/v1/models (status {response.status_code}) is not slotwise's")


def _codex(server: ServerInfo) -> tuple[str, str]:
    config = f"""\
model = "{server.model}"
model_provider = "slotwise"
model_context_window = {server.context}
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
    limit = {"context": server.context, "output": server.max_output}
    provider = {
        "npm": f"@ai-sdk/{packages[server.api]}",
        "options": {"baseURL": f"{server.url}/v1", "apiKey": key},
        "models": {server.model: {"limit": limit}},
    }
    return (
        {"model": f"slotwise/{server.model}", "provider": {"slotwise": provider}},
        "Save this as opencode.json in your project or in ~/.config/opencode, then run opencode.",
    )


def _claude(server: ServerInfo) -> tuple[Json, str]:
    env = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_MODEL": server.model,
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": server.model for size in ("HAIKU", "SONNET", "OPUS")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(server.max_output),
    }
    helper = f"printenv {KEY}" if server.has_key else f"echo {NO_KEY}"
    permissions = {"deny": ["WebSearch"]}  # Anthropic's servers run that tool
    config = {"apiKeyHelper": helper, "env": env, "permissions": permissions}
    return config, "Save this as slotwise.json, then run: claude --settings slotwise.json"


def _qwen(server: ServerInfo) -> tuple[Json, str]:
    key = f"${KEY}" if server.has_key else NO_KEY
    auth = {"selectedType": "openai", "baseUrl": f"{server.url}/v1", "apiKey": key}
    model = {"name": server.model, "generationConfig": {"contextWindowSize": server.context}}
    config = {"security": {"auth": auth}, "model": model}
    return config, "Merge this into ~/.qwen/settings.json, then run qwen."


def _aider(server: ServerInfo) -> tuple[Json, str]:
    name, key = f"openai/{server.model}", f'"${KEY}"' if server.has_key else NO_KEY
    limits = {"max_input_tokens": server.context, "max_output_tokens": server.max_output}
    return (
        {name: {"litellm_provider": "openai", "mode": "chat", **limits}},
        "Save this as .aider.model.metadata.json in your project, then run:\n"
        f"OPENAI_API_KEY={key} aider --openai-api-base '{server.url}/v1' --model {name}",
    )


class Agent(NamedTuple):
    configure: Callable[[ServerInfo], tuple[Json | str, str]]  # its config, and where that goes
    apis: tuple[Api, ...]  # the first is the default
    min_context: int  # with less, its own instructions leave little room for work


AGENTS = {
    "codex": Agent(_codex, ("responses",), 32_768),
    "opencode": Agent(_opencode, ("chat", "responses", "messages"), 32_768),
    "claude": Agent(_claude, ("messages",), 65_536),
    "qwen": Agent(_qwen, ("chat",), 65_536),
    "aider": Agent(_aider, ("chat",), 8_192),
}
