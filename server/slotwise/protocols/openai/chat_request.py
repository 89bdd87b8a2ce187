"""The body of POST /v1/chat/completions, mapped to a `ChatRequest`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from slotwise.core.errors import RequestError
from slotwise.core.messages import (
    ChatRequest,
    Constraint,
    Json,
    Message,
    Thinking,
    Tool,
    ToolCall,
    ToolChoice,
)
from slotwise.protocols import content, limits
from slotwise.protocols.body import missing
from slotwise.protocols.knobs import Alternatives, Limit, first
from slotwise.protocols.openai.choices import ChoicesBody


class Part(Struct):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None

    def read(self) -> str:
        text = first(self.text, self.refusal)
        if text is not None or self.type in (None, "text"):
            return text or ""
        return content.media_note(str(self.type))


class CalledFunction(Struct):
    name: str
    arguments: Any = None  # JSON text, but some clients send the object itself


class PastCall(Struct):
    function: CalledFunction
    id: str | None = None

    def read(self) -> ToolCall:
        arguments = content.json_text(self.function.arguments)
        return ToolCall(self.id or "", self.function.name, arguments)


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[str | Part] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def read(self) -> Message:
        given = self.content or self.refusal or ""
        parts = [given] if isinstance(given, str) else given
        thoughts = [p.thinking for p in parts if isinstance(p, Part) and p.thinking]
        said = (
            part if isinstance(part, str) else part.read()
            for part in parts
            if isinstance(part, str) or part.thinking is None
        )
        return Message(
            "tool" if self.role == "function" else self.role,
            content.join(said),
            self.reasoning_content or self.reasoning or "\n".join(thoughts),
            tuple(call.read() for call in self.tool_calls or ()),
            self.tool_call_id,
            self.name,
        )


class Function(Struct):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: Any = None  # however odd, a schema does not fail the request
    strict: bool | None = None


class ChatTool(Struct):
    type: str | None = None
    function: Function | None = None

    def read(self, param: str) -> Tool:
        if self.function is None:
            message = f"{param}: only tools of type 'function', with a 'function', are supported"
            raise RequestError(message, param=param)
        name, parameters = self.function.name, self.function.parameters
        return Tool(
            name,
            self.function.description or "",
            parameters if isinstance(parameters, dict) else None,
            bool(self.function.strict),
        )


class NamedChoice(Struct):
    function: Function


class NamedSchema(Struct):
    name: str | None = None
    strict: bool | None = None
    schema: Json | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: NamedSchema | None = None
    schema: Json | None = None  # llama-server's shorter form

    def read(self) -> Constraint:
        if self.type in (None, "text"):
            return Constraint()
        schema = first(self.json_schema.schema if self.json_schema else None, self.schema)
        if schema is None and self.type == "json_schema":
            raise missing("response_format.json_schema.schema")
        strict = bool(self.json_schema and self.json_schema.strict)
        return Constraint(schema or {"type": "object"}, strict=strict)


class ChatBody(ChoicesBody, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=limits.MESSAGES)]
    tools: Annotated[list[ChatTool], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    n_probs: Alternatives | None = None

    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    reasoning_budget_tokens: Limit | None = None
    thinking_budget_tokens: Limit | None = None
    thinking_token_budget: Limit | None = None
    reasoning_format: Literal["auto", "none", "deepseek", "deepseek-legacy"] | None = None

    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    functions: list[Any] | None = None

    def request(self) -> ChatRequest:
        if self.functions:
            raise RequestError("functions: not supported; send them as tools", param="functions")
        return ChatRequest(
            tuple(message.read() for message in self.messages),
            tuple(tool.read(f"tools[{i}]") for i, tool in enumerate(self.tools or ())),
            self._tool_choice(),
            self.response_format.read() if self.response_format else Constraint(),
            self._thinking(),
            template_kwargs=self.chat_template_kwargs or {},
            # Clients of vLLM turn the generation prompt off to have a message continued.
            add_generation_prompt=self.add_generation_prompt is not False
            or bool(self.continue_final_message),
        )

    def alternatives(self) -> int | None:
        """How many alternatives to report with each token; None for no log-probabilities."""
        if self.logprobs:
            return self.top_logprobs or 0
        if self.top_logprobs:
            raise RequestError("top_logprobs: needs logprobs to be true", param="top_logprobs")
        return self.n_probs or None

    def _tool_choice(self) -> ToolChoice:
        parallel = self.parallel_tool_calls is not False
        if isinstance(self.tool_choice, NamedChoice):
            return ToolChoice("required", self.tool_choice.function.name, parallel)
        return ToolChoice(self.tool_choice or "auto", None, parallel)

    def _thinking(self) -> Thinking:
        budget = first(
            self.reasoning_budget_tokens, self.thinking_budget_tokens, self.thinking_token_budget
        )
        format = "deepseek" if self.reasoning_format == "auto" else self.reasoning_format
        return Thinking(self.enable_thinking, self.reasoning_effort or None, budget, format)
