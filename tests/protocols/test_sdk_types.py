"""Every field and variant in the SDKs' request types is served, refused by name, or logged."""

import json
import re
from collections.abc import Iterable, Sequence
from types import SimpleNamespace, UnionType
from typing import Literal, Required, Union, get_args, get_origin

import pytest
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from openai._types import SequenceNotStr
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses
from typing_extensions import get_type_hints, is_typeddict

from slotwise.core.errors import RequestError
from slotwise.core.vocabulary import Fim
from slotwise.protocols.anthropic.reply import MessagesWriter
from slotwise.protocols.anthropic.request import MessagesBody
from slotwise.protocols.body import decode
from slotwise.protocols.openai.chat import ChatBody, ChatWriter
from slotwise.protocols.openai.completions import CompletionBody, CompletionWriter
from slotwise.protocols.responses.reply import ResponsesWriter
from slotwise.protocols.responses.request import ResponsesBody
from slotwise.protocols.responses.store import ResponseStore
from slotwise.protocols.writer import ServingConfig

SERVING = ServingConfig("model", "build", SimpleNamespace(fim=Fim(*[None] * 6)))
HELLO = [{"role": "user", "content": "Hello"}]
WORD = "sample"
SCALARS = {str: WORD, int: 2, float: 0.5, bool: True}
# How a body's Struct refuses a shape that it does not know.
MISREAD = re.compile(r": (expected|invalid|this field is required)")
# Shapes that the types allow and the vendors' own servers do not.
INCOMPLETE = {
    "messages[0].content",
    "tools[0].name",
    "tool_choice.tools[0].type",
    "text.format.schema",
    "response_format.json_schema.schema",
}
HEADERS = {"betas", "user_profile_id", "workspace_id"}  # the SDK does not put these in the body


def respond(body, serving):
    return ResponsesWriter(body, serving, ResponseStore(), "")


APIS = {
    chat.CompletionCreateParamsStreaming: (ChatBody, ChatWriter, {"messages": HELLO}),
    completions.CompletionCreateParamsStreaming: (
        CompletionBody,
        CompletionWriter,
        {"prompt": "Hi"},
    ),
    responses.ResponseCreateParamsStreaming: (ResponsesBody, respond, {"input": HELLO}),
    messages.MessageCreateParamsStreaming: (MessagesBody, MessagesWriter, {"messages": HELLO}),
    beta_messages.MessageCreateParamsStreaming: (MessagesBody, MessagesWriter, {"messages": HELLO}),
}


def samples(hint, depth):
    """Values of a type, the smallest first. Down to `depth`, each field and variant is in one."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        yield from arguments
    elif origin in (Union, UnionType, Required):
        for variant in arguments:
            yield from samples(variant, depth)
    elif origin in (list, Iterable, Sequence, SequenceNotStr):
        yield from ([sample] for sample in samples(arguments[0], depth))
    elif origin is dict or hint is object:
        yield {}
    elif hint in SCALARS:
        yield SCALARS[hint]
    elif is_typeddict(hint):
        fields = get_type_hints(hint, include_extras=True)
        required = [name for name in fields if get_origin(fields[name]) is Required]
        smallest = {name: next(samples(fields[name], 0)) for name in required}
        yield smallest
        for name in fields if depth else ():
            yield from (smallest | {name: sample} for sample in samples(fields[name], depth - 1))
    elif origin is not None:  # Annotated, with the SDK's notes on how to send it
        yield from samples(arguments[0], depth)


def names_its_cause(error, param):
    """A hosted tool is named by its type, wherever the request declared it."""
    return error.param.startswith(param) or "this request needs" in error.message


def generation(api, **fields):
    shape, writer, base = APIS[api]
    return writer(decode(json.dumps(base | fields).encode(), shape), SERVING).generation


@pytest.mark.parametrize("api", APIS, ids=lambda api: api.__module__)
def test_each_field_is_read_or_refused_by_its_name_or_logged(api, notices):
    shape, _, _ = APIS[api]
    faults = set()
    for name, hint in get_type_hints(api, include_extras=True).items():
        values = list(samples(hint, 3)) if name not in HEADERS else []
        assert values or name in HEADERS
        for value in values:
            try:
                generation(api, **{name: value})
            except RequestError as error:
                misread = MISREAD.search(error.message) and error.param not in INCOMPLETE
                if misread or not names_its_cause(error, name):
                    faults.add(error.message)
            else:
                assert name in shape.__struct_fields__ or repr(name) in notices.text
    assert not faults


@pytest.mark.parametrize("api", APIS, ids=lambda api: api.__module__)
def test_each_kind_of_history_item_reaches_the_model_or_is_reported(api, notices):
    [name] = APIS[api][2]
    bare = {"role": "user", "content": []}
    for items in samples(get_type_hints(api, include_extras=True)[name], 1):
        if not (isinstance(items, list) and isinstance(items[0], dict)):
            continue
        [item] = items
        inner = item["content"][0] if isinstance(item.get("content"), list) else item
        if WORD not in json.dumps({key: inner[key] for key in inner.keys() - {"id", "call_id"}}):
            continue
        try:
            read = repr(generation(api, **{name: [bare, item]}).request)
        except RequestError as error:
            assert names_its_cause(error, f"{name}[1]")
        else:
            assert WORD in read or " omitted: " in read or repr(inner["type"]) in notices.text, item
