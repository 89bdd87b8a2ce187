"""Talk in the terminal, to a model or to a running server."""

import math
from contextlib import AbstractContextManager
from typing import Annotated, Any

import httpx
from pydantic import Field

from slotwise import models
from slotwise.cli import arguments, terminal
from slotwise.cli.conversation import Conversation, ReplyFailed
from slotwise.cli.private_server import private_server
from slotwise.cli.remote import remote
from slotwise.core.errors import StartupError
from slotwise.core.files import read_text
from slotwise.core.settings import Settings
from slotwise.core.settings.engine import Cache, Context, Rope, Speculation
from slotwise.core.settings.flag import File, Flag, Listed, Section
from slotwise.core.settings.loading import Devices, Source
from slotwise.core.settings.replies import Chat, Samplers
from slotwise.core.settings.serving import Logs

# The settings that a request can carry to a running server, with their names there.
REQUEST_FIELDS = {field: field for field in Samplers.model_fields} | {
    "n_predict": "max_tokens",
    "alias": "model",
    "reverse_prompt": "stop",
    "chat_template_kwargs": "chat_template_kwargs",
    "reasoning": "enable_thinking",
    "reasoning_effort": "reasoning_effort",
    "reasoning_budget": "reasoning_budget_tokens",
    "reasoning_format": "reasoning_format",
    "grammar": "grammar",
    "grammar_file": "grammar",
    "json_schema": "json_schema",
    "json_schema_file": "json_schema",
}


class Talk(Section):
    """Conversation"""

    prompt: Annotated[str | None, Flag("Answer this once, and exit.", "-p")] = None
    file: Annotated[File | None, Flag("Likewise for a file's text, put after -p.", "-f")] = None
    system_prompt: Annotated[str | None, Flag("The system message.", "-sys")] = None
    url: Annotated[str | None, Flag("A running server, instead of a model.")] = None
    api_key: Annotated[
        Listed[str],
        Field(repr=False),
        Flag("That server's key.", env="LLAMA_API_KEY", repeat=True),
    ] = ()


class Flags(Talk, Source, Devices, Context, Rope, Cache, Speculation, Samplers, Chat, Logs):
    """All that `chat` reads."""


def run(words: list[str]) -> int:
    flags = arguments.read(Flags, words, "chat")
    texts = [flags.prompt, read_text(flags.file) if flags.file else None]
    once = [text for text in texts if text is not None]
    with _remote(flags, flags.url) if flags.url else _local(flags) as http:
        conversation = Conversation(http, flags.system_prompt, _options(flags) if flags.url else {})
        if not once:
            return terminal.converse(conversation)
        try:
            terminal.answer(conversation, "\n\n".join(once))
        except ReplyFailed as error:
            raise StartupError(str(error)) from None
    return 0


def _local(flags: Flags) -> AbstractContextManager[httpx.Client]:
    if flags.cache_disk is None:
        arguments.note_unused(flags, ["cache_dir"], "on a chat without --cache-disk")
    settings = Settings.of(flags)
    path = models.locate(settings)
    alone = {
        "spec_draft_model": models.locate_draft(settings),
        "parallel": settings.parallel or 1,
        "cache_disk": settings.cache_disk or 0,  # nothing said is kept, unless asked for
        "api_key": (),
    }
    return private_server(settings.model_copy(update=alone), path)


def _remote(flags: Flags, url: str) -> httpx.Client:
    read = {*REQUEST_FIELDS, *Talk.model_fields, *Logs.model_fields, "hf_token"}
    arguments.note_unused(flags, Flags.model_fields.keys() - read, "with --url")
    return remote(url, flags.api_key)


def _options(flags: Flags) -> dict[str, Any]:
    values = flags.model_dump(include=set(REQUEST_FIELDS), exclude_unset=True)
    values["alias"] = next(iter(flags.alias), None)
    values["reasoning"] = {"on": True, "off": False}.get(flags.reasoning)
    shape = flags.constraint()
    values |= {"grammar_file": shape.gbnf, "json_schema_file": shape.schema}
    # JSON has no infinity: false bans a token.
    values["logit_bias"] = [[token, bias > -math.inf and bias] for token, bias in flags.logit_bias]
    return {
        REQUEST_FIELDS[field]: value for field, value in values.items() if value not in (None, [])
    }
