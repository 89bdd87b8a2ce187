"""The body of POST /v1/responses, mapped to a `ChatRequest`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta

from slotwise.core.errors import RequestError
from slotwise.core.messages import ChatRequest, Json, Message, Thinking
from slotwise.protocols import limits
from slotwise.protocols.blocks import REASONING_FORMAT
from slotwise.protocols.body import convert
from slotwise.protocols.knobs import Count, Knobs, Limit
from slotwise.protocols.responses.items import ItemReader
from slotwise.protocols.responses.options import ReasoningOptions, TextFormat, TextOptions
from slotwise.protocols.responses.store import Store, StoredResponse
from slotwise.protocols.responses.tools import ResponsesChoice, ResponsesTools


class Asked(NamedTuple):
    request: ChatRequest
    tools: ResponsesTools
    input: list[Json]  # with the items that it only referred to
    previous: StoredResponse | None


class ResponsesBody(Knobs, kw_only=True):
    model: str | None = None  # any name is accepted
    input: str | Annotated[list[Json], Meta(max_length=limits.MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    metadata: dict[str, str] | None = None
    include: list[str] | None = None

    max_output_tokens: Count | None = None
    tools: Annotated[list[Json], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    reasoning_budget_tokens: Limit | None = None
    chat_template_kwargs: Json | None = None

    background: bool | None = None
    conversation: Any = None
    prompt: Any = None
    top_logprobs: int | None = None

    @property
    def format(self) -> TextFormat:
        return (self.text and self.text.format) or TextFormat("text")

    @property
    def effort(self) -> str | None:
        return (self.reasoning and self.reasoning.effort) or None

    def read(self, store: Store, owner: str) -> Asked:
        self._refuse_unsupported()
        previous, placed = None, []
        if self.previous_response_id:
            previous = store.find(owner, self.previous_response_id, "previous_response_id")
            placed = [("previous_response_id", item) for item in previous.history()]
        own = list(self._items(store, owner))
        placed += own
        if len(placed) > limits.MESSAGES:
            raise RequestError(f"input: over {limits.MESSAGES} items", param="input")
        tools = ResponsesTools()
        tools.declare(self.tools or (), "tools")
        reader = ItemReader(tools)
        messages = reader.messages(placed)
        if self.instructions:
            messages.insert(0, Message("system", self.instructions))
        if not messages:
            raise RequestError("input: there is no message in it", param="input")

        given = self.tool_choice or "auto"
        choice = given if isinstance(given, str) else convert(given, ResponsesChoice, "tool_choice")
        format = (reader.text and reader.text.format) or self.format
        effort = (reader.reasoning and reader.reasoning.effort) or self.effort
        request = ChatRequest(
            tuple(messages),
            *tools.offer(choice, self.parallel_tool_calls is not False),
            format.read(),
            Thinking(None, effort, self.reasoning_budget_tokens, REASONING_FORMAT),
            template_kwargs=self.chat_template_kwargs or {},
        )
        return Asked(request, tools, [item for _, item in own], previous)

    def _items(self, store: Store, owner: str) -> Iterator[tuple[str, Json]]:
        if isinstance(self.input, str):
            yield "input", {"role": "user", "content": self.input}
            return
        referred: set[str] = set()
        for i, item in enumerate(self.input or ()):
            at = f"input[{i}]"
            if item.get("type") == "item_reference" or item.keys() == {"id"}:
                id = convert(item.get("id"), str, f"{at}.id")
                if id in referred:  # or a small request could unfold into gigabytes
                    raise RequestError(f"{at}: this item is already in the input", param=at)
                referred.add(id)
                item = store.item(owner, id, f"{at}.id")
            yield at, item

    def _refuse_unsupported(self) -> None:
        logprobs = "/v1/chat/completions has log-probabilities"
        for param, given, advice in (
            ("background", self.background, "stream the response"),
            ("conversation", self.conversation, "use previous_response_id"),
            ("prompt", self.prompt, "send instructions and input"),
            ("top_logprobs", self.top_logprobs, logprobs),
            ("include", "message.output_text.logprobs" in (self.include or ()), logprobs),
        ):
            if given:
                raise RequestError(f"{param}: not supported here; {advice}", param=param)
