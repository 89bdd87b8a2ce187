"""A conversation and what is asked of its next turn, free of any wire format."""

from typing import Any, Literal, Self

from msgspec import Struct

from slotwise.core.images import Image, PromptImage

Role = Literal["system", "developer", "user", "assistant", "tool"]
ReasoningFormat = Literal["none", "deepseek", "deepseek-legacy"]
Json = dict[str, Any]
TYPE_NAMES = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    type(None): "null",
}


class Parts(str):
    """Content that came in several parts: one on each line, unless a template joins them itself."""

    parts: tuple[str, ...]

    def __new__(cls, *parts: str) -> Self:
        joined = super().__new__(cls, "\n".join(parts))
        joined.parts = parts
        return joined


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON text as the client sent it, which may be broken


class Message(Struct, frozen=True):
    role: Role
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None  # the call that a tool message answers
    name: str | None = None


class Tool(Struct, frozen=True):
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    # A Lark grammar that the tool's single string parameter must match.
    input_grammar: str | None = None
    # Callable, but not listed with the others: the history defines it where it was loaded.
    deferred: bool = False


class ToolChoice(Struct, frozen=True):
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # with "required": this tool and no other
    parallel: bool = True
    restricted: bool = False  # the client has named the only tools that may be called


class Constraint(Struct, frozen=True):
    """The shape of the answer. At most one of `schema` and `gbnf` is set."""

    schema: Json | None = None
    gbnf: str | None = None
    param: str = "response_format"  # the request field to blame
    strict: bool = True  # False: keywords that no grammar can enforce are left out, not refused


class Thinking(Struct, frozen=True):
    """A request's say on reasoning. None leaves the choice to the server's flags."""

    enabled: bool | None = None
    effort: str | None = None
    budget: int | None = None  # tokens; -1 is unlimited
    format: ReasoningFormat | None = None
    # A client's standing default. Unlike `effort`, it never turns reasoning on or lifts a budget.
    default_effort: str | None = None


class ChatRequest(Struct, frozen=True):
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    constraint: Constraint = Constraint()
    thinking: Thinking = Thinking()
    stop: tuple[str, ...] = ()
    template_kwargs: Json = {}
    add_generation_prompt: bool = True
    images: dict[str, Image] = {}  # by the word that stands for each in the messages


class Prompt(Struct, frozen=True):
    """Token ids, with the places where a later prompt is likely to part from this one."""

    tokens: list[int]
    # The offset at which each message starts, ascending, with its role.
    messages: tuple[tuple[int, Role], ...] = ()
    # The offset at which the generation prompt starts.
    reply_at: int | None = None
    images: tuple[PromptImage, ...] = ()  # in order; their cells have negative ids

    @property
    def image_bytes(self) -> int:
        return sum(len(image.data) for image in self.images)

    @property
    def text_tokens(self) -> list[int]:
        return [token for token in self.tokens if token >= 0] if self.images else self.tokens
