"""Talk in the terminal, to a model or to a running server."""

import math
import os
import re
import shlex
import stat
import sys
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import httpx
from rich.console import Console

from slotwise.cli import arguments
from slotwise.cli.client import ChatClient, http_client, image_part
from slotwise.cli.private_server import private_server
from slotwise.core.errors import StartupError
from slotwise.core.files import read_text, text_of
from slotwise.core.settings import ModelSettings, Settings
from slotwise.core.settings.flag import ApiKeys, FilePath, flag
from slotwise.core.settings.replies import Samplers
from slotwise.core.settings.serving import Logs
from slotwise.models.resolve import located

# The settings that a request can carry to a running server: by their own names, or by these.
SAME_NAME = {*Samplers.model_fields, "grammar", "json_schema", "chat_template_kwargs"}
SAME_NAME |= {"reasoning_effort", "reasoning_format"}
REQUEST_FIELDS = {field: field for field in SAME_NAME} | {
    "n_predict": "max_tokens",
    "alias": "model",
    "reverse_prompt": "stop",
    "reasoning": "enable_thinking",
    "reasoning_budget": "reasoning_budget_tokens",
    "grammar_file": "grammar",
    "json_schema_file": "json_schema",
}
HELP = (
    "/clear starts over, /image FILE adds an image, Ctrl-C stops a reply and Ctrl-D leaves. "
    "A line that ends in \\ goes on."
)
# A model can print escape sequences, and a terminal would obey them.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

stderr = Console(stderr=True, style="dim", highlight=False)  # standard output is for answers


class Flags(ModelSettings, Logs):
    """Conversation"""

    prompt: str | None = flag(None, "Answer this once, and exit. Piped text follows it.", "-p")
    file: FilePath | None = flag(
        None, "Likewise for a file's text, put after -p; - is the input.", "-f"
    )
    image: tuple[FilePath, ...] = flag((), "An image to go with the first question.", repeat=True)
    system_prompt: str | None = flag(None, "The system message.", "-sys")
    url: str | None = flag(None, "A running server, instead of a model.")
    api_key: ApiKeys = flag((), "That server's key.", env="LLAMA_API_KEY", repeat=True)


def run(words: list[str]) -> int:
    flags = arguments.read(Flags, words, "chat")
    question = [] if flags.prompt is None else [flags.prompt]
    if flags.file and flags.file != Path("-"):
        question.append(read_text(flags.file))
    if flags.file == Path("-") or (question and _is_piped()):
        question += filter(None, [text_of(sys.stdin.buffer, "standard input")])
        if not question:
            raise StartupError("-f -: there is no text on standard input")
    images = [image_part(path) for path in flags.image]
    server: AbstractContextManager[httpx.Client]
    if flags.url:
        unsent = ModelSettings.model_fields.keys() - {*REQUEST_FIELDS, "hf_token"}
        arguments.note_unused(flags, unsent, "with --url")
        server, fields = http_client(flags.url, flags.api_key), _request_fields(flags)
    else:
        server, fields = _own_server(flags), {}
    with server as http:
        conversation = ChatClient(http, flags.system_prompt, fields)
        for image in images:
            conversation.attach(image)
        if not question:
            return _converse(conversation)
        _answer(conversation, "\n\n".join(question))
    return 0


def _is_piped() -> bool:
    """Not a socket: a service or ssh may hold one open, and never write to it."""
    mode = os.fstat(0).st_mode if sys.stdin else 0
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


def _own_server(flags: Flags) -> AbstractContextManager[httpx.Client]:
    if flags.cache_disk is None:
        arguments.note_unused(flags, ["cache_dir"], "on a chat without --cache-disk")
    settings, path = located(Settings.of(flags))
    private = {
        "parallel": settings.parallel or 1,
        "cache_disk": settings.cache_disk or 0,  # nothing said is kept, unless asked for
        "api_key": (),
    }
    return private_server(settings.model_copy(update=private), path)


def _request_fields(flags: Flags) -> dict[str, Any]:
    values = flags.model_dump(include=set(REQUEST_FIELDS), exclude_unset=True)
    values["alias"] = next(iter(flags.alias), None)
    values["reasoning"] = {"on": True, "off": False}.get(flags.reasoning)
    constraint = flags.constraint()
    values |= {"grammar_file": constraint.gbnf, "json_schema_file": constraint.schema}
    values["logit_bias"] = [  # JSON has no infinity: false bans a token
        [token, False if bias == -math.inf else bias] for token, bias in flags.logit_bias
    ]
    return {
        REQUEST_FIELDS[field]: value for field, value in values.items() if value not in (None, [])
    }


def _answer(conversation: ChatClient, question: str) -> None:
    """Print one reply as it arrives, with its reasoning dimmed."""
    thinking, last = False, "\n"
    try:
        for field, delta in conversation.ask(question):
            if field == "reasoning_content":
                thinking = True
                stderr.out(_printable(delta), end="")
                continue
            if thinking:
                thinking = False
                stderr.out("\n")
            last = delta
            print(_printable(delta) if sys.stdout.isatty() else delta, end="", flush=True)
    finally:
        if thinking:
            stderr.out()
        if not last.endswith("\n"):
            print(flush=True)
    if conversation.finish_reason == "length":
        stderr.out("[cut off at the token limit]")


def _converse(conversation: ChatClient) -> int:
    """Answer each line until the input ends. A failed reply leaves the history as it was."""
    interactive, status = sys.stdin.isatty(), 0
    if interactive:
        with suppress(ImportError):  # an optional part of Python
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message
        stderr.out(HELP)
    while True:
        try:
            match question := _read("\n> " if interactive else ""):
                case "/exit" | "/bye" | "/quit":
                    return status
                case "/help" | "/?":
                    stderr.out(HELP)
                case "/clear":
                    conversation.history.clear()
                    conversation.images.clear()
                case _ if question.startswith("/image "):
                    conversation.attach(image_part(_typed_path(question.removeprefix("/image "))))
                case _ if question.strip():
                    _answer(conversation, question)
                    if interactive:
                        _show_speed(conversation)
        except EOFError:
            return status
        except StartupError as error:
            print(f"slotwise: {_printable(str(error))}", file=sys.stderr)
            status = 0 if interactive else 1
        except KeyboardInterrupt:
            if not interactive:
                raise


def _read(prompt: str) -> str:
    indent = "  " if prompt else ""
    text = input(prompt).removesuffix("\r")
    while text.endswith("\\"):
        text = text[:-1] + "\n" + input(indent).removesuffix("\r")
    return text


def _typed_path(text: str) -> Path:
    """A file that is dragged into a terminal arrives quoted, as for a shell."""
    with suppress(ValueError):
        if not os.path.lexists(text) and len(words := shlex.split(text)) == 1:
            text = words[0]
    return Path(os.path.expanduser(text.strip()))  # noqa: PTH111 - Path's own fails on ~name


def _show_speed(conversation: ChatClient) -> None:
    match conversation.timings:
        case {"predicted_n": int(tokens), "predicted_per_second": float(rate)}:
            stderr.out(f"[{tokens} tokens, {rate:.1f} tokens/s]")


def _printable(text: str) -> str:
    return CONTROL.sub("\ufffd", text.replace("\r", ""))
