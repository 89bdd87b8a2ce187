"""Which template to use: the one that the flags name, else the model's, else one of our own."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slotwise.chat.templates.adapter import TemplateAdapter
from slotwise.chat.templates.jinja import Template, TemplateError
from slotwise.chat.templates.probes import sketch
from slotwise.core.errors import StartupError
from slotwise.core.files import read_text, shipped
from slotwise.core.settings import Settings
from slotwise.core.vocabulary import Vocabulary

log = logging.getLogger("slotwise.chat")

KEY = "tokenizer.chat_template"
JINJA = re.compile(r"\{[{%]")


def built_in() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in shipped("templates").glob("*.jinja")))


def choose(
    vocabulary: Vocabulary, metadata: Mapping[str, str], settings: Settings
) -> tuple[str, TemplateAdapter]:
    """The template's name, and the template. One that was asked for is never replaced."""
    asked = _asked(settings)
    name, source = asked or ("from the model", _with_tools(metadata))
    try:
        return name, _load(source, vocabulary, settings.chat_template_kwargs)
    except TemplateError as error:
        if asked:
            raise StartupError(f"cannot use the chat template {name}: {error}") from None
        thinks = {"<think>", "<tool_call>"} <= vocabulary.specials.keys()
        name = "chatml-thinking" if thinks else "chatml"
        fault = f"cannot be used ({error})" if source else "is missing"
        if not settings.embeddings:  # such a model has no chat
            advice = "--chat-template-file sets another"
            log.warning("the model's chat template %s: using %s; %s", fault, name, advice)
    return name, _load(read_text(built_in()[name]), vocabulary, {})


def _asked(settings: Settings) -> tuple[str, str] | None:
    if path := settings.chat_template_file:
        return str(path), _unwrapped(read_text(path), path)
    if not (text := settings.chat_template):
        return None
    if JINJA.search(text):
        return "from --chat-template", text
    if text not in (known := built_in()):
        raise StartupError(
            f"--chat-template: no template is called {text!r}; give one of {', '.join(known)}, "
            "or a file with --chat-template-file, or leave the flag out to use the model's own"
        )
    return text, read_text(known[text])


def _unwrapped(text: str, path: Path) -> str:
    """The template in a file, which may be a tokenizer_config.json or a string copied from one."""
    if re.match(r"\s*<(!doctype html|html)", text, re.IGNORECASE):
        raise StartupError(f"{path} is a web page, not a template; download the raw file")
    if text.lstrip().startswith("```"):
        raise StartupError(f"{path} starts with a Markdown fence; remove the ``` lines")
    try:
        saved = json.loads(text)
    except (ValueError, RecursionError) as error:
        # Taken for a template, a broken config would put all of its text into every prompt.
        if re.search(r'"chat_template"\s*:', text):
            raise StartupError(f"{path} is not valid JSON: {error}") from None
        return text
    if isinstance(saved, dict):
        saved = saved.get("chat_template")
    if isinstance(saved, list):
        entries = [entry for entry in saved if isinstance(entry, dict)]
        named = {f"{KEY}.{entry.get('name')}": str(entry.get("template")) for entry in entries}
        saved = _with_tools({KEY: named.get(f"{KEY}.default", ""), **named})
    if not isinstance(saved, str):
        raise StartupError(f"{path} is JSON with no chat_template in it")
    return saved


def _with_tools(metadata: Mapping[str, str]) -> str:
    """Some models have a second template for requests with tools. This makes one of the two."""
    plain, tools = metadata.get(KEY, ""), metadata.get(f"{KEY}.tool_use", "")
    if not tools or not JINJA.search(plain):
        return tools or plain
    plain, tools = plain.removesuffix("\n"), tools.removesuffix("\n")
    return "{% if tools +%}" + tools + "{%+ else +%}" + plain + "{%+ endif %}"


def _load(source: str, vocabulary: Vocabulary, variables: dict[str, Any]) -> TemplateAdapter:
    bos, eos = (
        "" if token is None else vocabulary.piece(token).decode(errors="replace")
        for token in (vocabulary.bos, vocabulary.eos)
    )
    adapter = TemplateAdapter(Template(source, bos=bos, eos=eos))
    [question] = sketch("user")
    if question.content not in adapter.render([question], variables=variables):
        raise TemplateError("it does not print the user's message")
    return adapter
