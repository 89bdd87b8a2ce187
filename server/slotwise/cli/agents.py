"""What each coding agent must be told in order to use this server.

A key is never written out: each file names the variable that holds it.
"""

import json
from collections.abc import Callable
from typing import Literal, NamedTuple

from slotwise.core.messages import Json

Api = Literal["chat", "responses", "messages"]

KEY = "LLAMA_API_KEY"
_NO_KEY = "none"  # most agents refuse to start without one
_PACKAGES = {
    "chat": "@ai-sdk/openai-compatible",
    "responses": "@ai-sdk/openai",
    "messages": "@ai-sdk/anthropic",
}


class Target(NamedTuple):
    url: str
    model: str
    context: int
    keyed: bool
    api: Api

    @property
    def output(self) -> int:
        """Agents keep this much of the context free for a reply."""
        return min(self.context // 4, 32_000)


class Setup(NamedTuple):
    text: str
    advice: str  # where the text goes


def _codex(target: Target) -> Setup:
    lines = [
        f'model = "{target.model}"',
        'model_provider = "slotwise"',
        f"model_context_window = {target.context}",
        "show_raw_agent_reasoning = true",
        'web_search = "disabled"',
        "",
        "[model_providers.slotwise]",
        'name = "slotwise"',
        f'base_url = "{target.url}/v1"',
        'wire_api = "responses"',
        *([f'env_key = "{KEY}"'] if target.keyed else []),
    ]
    return Setup("\n".join(lines), "Put this at the top of ~/.codex/config.toml, then run codex.")


def _opencode(target: Target) -> Setup:
    limit = {"context": target.context, "output": target.output}
    provider = {
        "npm": _PACKAGES[target.api],
        "options": {
            "baseURL": f"{target.url}/v1",
            "apiKey": f"{{env:{KEY}}}" if target.keyed else _NO_KEY,
        },
        "models": {target.model: {"limit": limit}},
    }
    return _json(
        {"model": f"slotwise/{target.model}", "provider": {"slotwise": provider}},
        "Save this as opencode.json in your project or in ~/.config/opencode, then run opencode.",
    )


def _claude(target: Target) -> Setup:
    sizes = ("HAIKU", "SONNET", "OPUS")
    env = {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_MODEL": target.model,
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": target.model for size in sizes},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.output),
    }
    helper = f"printenv {KEY}" if target.keyed else f"echo {_NO_KEY}"
    permissions = {"deny": ["WebSearch"]}  # Anthropic's servers run that tool
    return _json(
        {"apiKeyHelper": helper, "env": env, "permissions": permissions},
        "Save this as slotwise.json, then run: claude --settings slotwise.json",
    )


def _qwen(target: Target) -> Setup:
    auth = {
        "selectedType": "openai",
        "baseUrl": f"{target.url}/v1",
        "apiKey": f"${KEY}" if target.keyed else _NO_KEY,
    }
    model = {"name": target.model, "generationConfig": {"contextWindowSize": target.context}}
    return _json(
        {"security": {"auth": auth}, "model": model},
        "Merge this into ~/.qwen/settings.json, then run qwen.",
    )


def _aider(target: Target) -> Setup:
    name, key = f"openai/{target.model}", f'"${KEY}"' if target.keyed else _NO_KEY
    facts = {
        "litellm_provider": "openai",
        "mode": "chat",
        "max_input_tokens": target.context,
        "max_output_tokens": target.output,
    }
    return _json(
        {name: facts},
        "Save this as .aider.model.metadata.json in your project, then run:\n"
        f"OPENAI_API_KEY={key} aider --openai-api-base '{target.url}/v1' --model {name}",
    )


def _json(value: Json, advice: str) -> Setup:
    return Setup(json.dumps(value, indent=2), advice)


class Agent(NamedTuple):
    setup: Callable[[Target], Setup]
    apis: tuple[Api, ...]  # the first is the default
    context: int  # with less, its own instructions leave little room for work


AGENTS = {
    "codex": Agent(_codex, ("responses",), 32_768),
    "opencode": Agent(_opencode, ("chat", "responses", "messages"), 32_768),
    "claude": Agent(_claude, ("messages",), 65_536),
    "qwen": Agent(_qwen, ("chat",), 65_536),
    "aider": Agent(_aider, ("chat",), 8_192),
}
