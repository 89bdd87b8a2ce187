"""The body of POST /v1/responses, mapped to a `ChatRequest`."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, NamedTuple

from msgspec import Meta

from slotwise.core.errors import FieldError
from slotwise.core.messages import ChatRequest, Json, Message, Thinking
from slotwise.protocols import fields, limits
from slotwise.protocols.blocks import REASONING_FORMAT
from slotwise.protocols.body import convert, unsupported
from slotwise.protocols.fields import AnswerFormat, GenerationFields, ThinkingOptions, first_given
from slotwise.protocols.responses.items import ItemReader, TextOptions
from slotwise.protocols.responses.store import ResponseStore, StoredResponse
from slotwise.protocols.responses.tools import ResponsesChoice, ResponsesTools

_LOGPROBS = "/v1/chat/completions has log-probabilities"


class ResponsesRequest(NamedTuple):
    request: ChatRequest
    tools: ResponsesTools
    input: list[Json]  # with the items that it only referred to
    previous: StoredResponse | None


class ResponsesBody(GenerationFields, kw_only=True):
    unsupported: ClassVar = GenerationFields.unsupported | {
        "background": "stream the response",
        "conversation": "use previous_response_id",
        "prompt": "send instructions and input",
        "moderation": "this server has no moderation model",
        "top_logprobs": _LOGPROBS,
    }

    input: str | Annotated[list[Json], Meta(max_length=limits.MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    metadata: dict[str, str] | None = None
    include: list[str] | None = None

    return_progress: bool | None = None
    max_output_tokens: fields.NonNegative | None = None
    tools: Annotated[list[Json], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ThinkingOptions | None = None
    enable_thinking: bool | None = None
    reasoning_budget_tokens: fields.CountOrNoLimit | None = None
    chat_template_kwargs: Json | None = None

    @property
    def format(self) -> AnswerFormat:
        return (self.text and self.text.format) or AnswerFormat(type="text")

    def read(self, store: ResponseStore, owner: str) -> ResponsesRequest:
        if "message.output_text.logprobs" in (self.include or ()):
            raise unsupported("include", _LOGPROBS)
        previous, located = None, []
        if self.previous_response_id:
            previous = store.find(owner, self.previous_response_id, "previous_response_id")
            located = [("previous_response_id", item) for item in previous.history()]
        own = list(self._items(store, owner))
        located += own
        if len(located) > limits.MESSAGES:
            raise FieldError("input", f"over {limits.MESSAGES} items")
        tools = ResponsesTools()
        tools.declare(self.tools or (), "tools")
        reader = ItemReader(tools)
        messages = reader.messages(located)
        if self.instructions:
            messages.insert(0, Message("system", self.instructions))
        if not messages:
            raise FieldError("input", "there is no message in it")

        given = self.tool_choice or "auto"
        choice = given if isinstance(given, str) else convert(given, ResponsesChoice, "tool_choice")
        format = (reader.text and reader.text.format) or self.format
        request = ChatRequest(
            tuple(messages),
            *tools.offer(choice, self.parallel_tool_calls is not False),
            format.read("text.format"),
            self._thinking(reader.reasoning),
            template_kwargs=self.chat_template_kwargs or {},
        )
        return ResponsesRequest(request, tools, [item for _, item in own], previous)

    def _thinking(self, update: ThinkingOptions | None) -> Thinking:
        asked = (self.reasoning or ThinkingOptions()).read()
        return Thinking(
            first_given(self.enable_thinking, asked.enabled),
            (update and update.effort) or asked.effort,
            first_given(self.reasoning_budget_tokens, asked.budget),
            REASONING_FORMAT,
        )

    def _items(self, store: ResponseStore, owner: str) -> Iterator[tuple[str, Json]]:
        if isinstance(self.input, str):
            yield "input", {"role": "user", "content": self.input}
            return
        referred: set[str] = set()
        for i, item in enumerate(self.input or ()):
            at = f"input[{i}]"
            if item.get("type") == "item_reference" or item.keys() == {"id"}:
                id = convert(item.get("id"), str, f"{at}.id")
                if id in referred:  # or a small request could unfold into gigabytes
                    raise FieldError(at, "this item is already in the input")
                referred.add(id)
                item = store.item(owner, id, f"{at}.id")
            yield at, item
