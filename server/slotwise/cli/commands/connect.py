"""Print the configuration for an agent: connect codex|opencode|claude|qwen|aider."""

import re
import sys
from typing import Annotated
from urllib.parse import quote

import httpx
import msgspec
from pydantic import Field

from slotwise.cli import arguments
from slotwise.cli.agents import AGENTS, KEY, Api, Target
from slotwise.cli.options import suggestion
from slotwise.cli.remote import remote
from slotwise.core.errors import StartupError
from slotwise.core.settings.flag import Flag, Listed, Section
from slotwise.core.settings.serving import Http


class Flags(Section):
    """Connecting"""

    url: Annotated[str | None, Flag("The running server; by default, this machine's.")] = None
    port: Annotated[int, Field(ge=1, le=65535), Flag("Its port, without --url.")] = Http().port
    api_key: Annotated[
        Listed[str], Field(repr=False), Flag("Its key, which is not printed.", env=KEY, repeat=True)
    ] = ()
    api: Annotated[Api | None, Flag("The protocol, for an agent that speaks several.")] = None


class _Meta(msgspec.Struct):
    n_ctx: int


class _Model(msgspec.Struct):
    id: str
    meta: _Meta


class _Listing(msgspec.Struct):
    data: Annotated[list[_Model], msgspec.Meta(min_length=1)]


def run(words: list[str]) -> int:
    name = words[0] if words and not words[0].startswith("-") else ""
    flags = arguments.read(Flags, words[bool(name) :], "connect")
    if name not in AGENTS:
        hint = suggestion(name, list(AGENTS))
        raise StartupError(f"name an agent first: slotwise connect {'|'.join(AGENTS)}{hint}")
    agent = AGENTS[name]
    if flags.api and flags.api not in agent.apis:
        raise StartupError(f"--api {flags.api}: {name} speaks only {agent.apis[0]}")
    with remote(flags.url or f"127.0.0.1:{flags.port}", flags.api_key) as http:
        target = _ask(http, flags.api or agent.apis[0], keyed=bool(flags.api_key))
    setup = agent.setup(target)
    notes = [setup.advice]
    if target.keyed:
        notes.append(f"The key is read from {KEY}: export it before you start {name}.")
    if target.context < agent.context:
        notes.append(
            f"The context of {target.context} tokens is small for {name}: "
            f"start the server with -c {agent.context} or more."
        )
    print(*notes, sep="\n", file=sys.stderr)
    print(setup.text)
    return 0


def _ask(http: httpx.Client, api: Api, *, keyed: bool) -> Target:
    url = str(http.base_url.copy_with(userinfo=b"")).rstrip("/")
    try:
        response = http.get("/v1/models")
    except httpx.HTTPError as error:
        raise StartupError(f"no server at {url} ({error}): start one, or give --url") from None
    if response.status_code == 401:
        raise StartupError(f"{url} wants {'another' if keyed else 'a'} key: set {KEY}")
    if response.status_code == 503:
        raise StartupError(f"{url} is still loading its model")
    try:
        model = msgspec.json.decode(response.content, type=_Listing).data[0]
    except ValueError:
        message = f"{url}/v1/models (status {response.status_code}) is not slotwise's"
        raise StartupError(message) from None
    # Any model name is accepted, so it can lose whatever a shell or a config file would act on.
    name = re.sub(r"[^\w.:/+-]", "-", model.id, flags=re.ASCII)
    return Target(quote(url, safe=":/[]%"), name, model.meta.n_ctx, keyed, api)
