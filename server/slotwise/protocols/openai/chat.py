"""POST /v1/chat/completions."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from slotwise.core.errors import FieldError
from slotwise.core.events import CallArguments, CallEnd, CallStart, Event, Reasoning, Text
from slotwise.core.messages import ChatRequest, Json, Message, Thinking, Tool, ToolCall, ToolChoice
from slotwise.protocols import content, fields, limits
from slotwise.protocols.body import missing
from slotwise.protocols.fields import AnswerFormat, first_given, read_thinking
from slotwise.protocols.openai.choices import ChoicesBody, ChoicesWriter
from slotwise.protocols.openai.tools import CalledTool, InputReader, ToolDefinition
from slotwise.protocols.toolset import hosted_tool_error
from slotwise.protocols.turn import Turn
from slotwise.protocols.writer import ServingConfig, new_id


class PastCall(Struct):
    id: str | None = None
    type: Any = None  # this and `index` only repeat what the other fields and the order say
    index: Any = None
    function: CalledTool | None = None
    custom: CalledTool | None = None

    def read(self, at: str) -> ToolCall:
        if called := self.function or self.custom:
            return called.read(self.id)
        raise missing(f"{at}.function")


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[str | Json] | None = None
    refusal: str | None = None
    audio: Any = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[PastCall] | None = None
    function_call: CalledTool | None = None  # the form before tool_calls
    tool_call_id: str | None = None
    name: str | None = None

    def read(self, at: str) -> Message:
        said = self.content or self.refusal or (content.media_note("audio") if self.audio else "")
        reasoning = self.reasoning_content or self.reasoning or ""
        if isinstance(said, list):
            reasoning = reasoning or "\n".join(filter(None, map(_reasoning_in, said)))
            said = [part for part in said if _reasoning_in(part) is None]
        calls = [call.read(f"{at}.tool_calls[{i}]") for i, call in enumerate(self.tool_calls or ())]
        if self.function_call and not calls:
            calls.append(self.function_call.read(None))
        role = "tool" if self.role == "function" else self.role
        text = content.parts_text(said, f"{at}.content")
        return Message(role, text, reasoning, tuple(calls), self.tool_call_id, self.name)


def _reasoning_in(part: str | Json) -> str | None:
    reasoning = part.get("thinking") if isinstance(part, dict) else None
    return None if reasoning is None else content.json_text(reasoning)


class ChatTool(Struct):
    """A tool, or in `tool_choice` a reference to one."""

    type: str | None = None
    function: ToolDefinition | None = None
    custom: ToolDefinition | None = None

    def read(self, at: str) -> Tool:
        if self.function:
            return self.function.as_function()
        if self.custom:
            return self.custom.as_custom()
        if self.type in (None, "function", "custom"):
            raise FieldError(at, "a tool needs a 'function' or a 'custom'")
        raise hosted_tool_error(self.type, at)


ChatTools = Annotated[list[ChatTool], Meta(max_length=limits.TOOLS)]


class AllowedTools(Struct):
    tools: ChatTools
    mode: Literal["auto", "required"] = "auto"


class ChatChoice(ChatTool):
    allowed_tools: AllowedTools | None = None


class ChatBody(ChoicesBody, kw_only=True):
    aliases: ClassVar = ChoicesBody.aliases | {"thinking_budget": "reasoning_budget_tokens"}
    unsupported: ClassVar = ChoicesBody.unsupported | {
        "functions": "send them as tools",
        "audio": "this server writes text only",
        "web_search_options": "declare a tool, and search in the client",
        "moderation": "this server has no moderation model",
    }

    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=limits.MESSAGES)]
    tools: ChatTools | None = None
    tool_choice: Literal["auto", "none", "required"] | ChatChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: AnswerFormat | None = None
    logprobs: bool | None = None
    top_logprobs: fields.TopLogprobs | None = None

    thinking: fields.ThinkingField = None  # DeepSeek's and Z.ai's name
    reasoning: fields.ThinkingField = None  # OpenRouter's
    think: fields.ThinkingField = None  # Ollama's
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    reasoning_budget_tokens: fields.CountOrNoLimit | None = None
    thinking_budget_tokens: fields.CountOrNoLimit | None = None
    thinking_token_budget: fields.CountOrNoLimit | None = None
    reasoning_format: Literal["auto", "none", "deepseek", "deepseek-legacy"] | None = None

    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def request(self) -> ChatRequest:
        format = self.response_format or AnswerFormat()
        return ChatRequest(
            tuple(message.read(f"messages[{i}]") for i, message in enumerate(self.messages)),
            *self._offer(),
            format.read("response_format", "json_schema.schema"),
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
            raise FieldError("top_logprobs", "needs logprobs to be true")
        return self.n_probs or None

    def _offer(self) -> tuple[tuple[Tool, ...], ToolChoice]:
        tools = tuple(tool.read(f"tools[{i}]") for i, tool in enumerate(self.tools or ()))
        choice, parallel = self.tool_choice or "auto", self.parallel_tool_calls is not False
        if isinstance(choice, str):
            return tools, ToolChoice(choice, None, parallel)
        if choice.allowed_tools is None:
            return tools, ToolChoice("required", choice.read("tool_choice").name, parallel)
        allowed = {tool.read("tool_choice").name for tool in choice.allowed_tools.tools}
        tools = tuple(tool for tool in tools if tool.name in allowed)
        return tools, ToolChoice(choice.allowed_tools.mode, None, parallel, restricted=True)

    def _thinking(self) -> Thinking:
        asked = read_thinking(first_given(self.thinking, self.reasoning, self.think))
        budgets = (
            self.reasoning_budget_tokens,
            self.thinking_budget_tokens,
            self.thinking_token_budget,
        )
        return Thinking(
            first_given(self.enable_thinking, asked.enabled),
            self.reasoning_effort or asked.effort,
            first_given(*budgets, asked.budget),
            "deepseek" if self.reasoning_format == "auto" else self.reasoning_format,
        )


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, serving: ServingConfig) -> None:
        super().__init__(body, serving, body.request(), body.alternatives())
        self._custom_tools = {tool.custom.name for tool in body.tools or () if tool.custom}
        self._readers: dict[int, InputReader] = {}  # of the choices that are in a custom call

    def _opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": None}}

    def _delta(self, index: int, event: Event | None) -> Json | None:
        match event:
            case None:
                return {"delta": {}}
            case Text(text):
                return {"delta": {"content": text}}
            case Reasoning(text):
                return {"delta": {"reasoning_content": text}}
            case CallStart() | CallArguments() | CallEnd():
                if call := self._call_delta(index, event):
                    return {"delta": {"tool_calls": [{"index": event.index, **call}]}}
        return None

    def _call_delta(self, index: int, event: CallStart | CallArguments | CallEnd) -> Json | None:
        if isinstance(event, CallStart):
            self._readers.pop(index, None)
            if event.name in self._custom_tools:
                self._readers[index] = InputReader()
            return self._call(event.name, "")
        if reader := self._readers.get(index):
            text = reader.feed(event.text) if isinstance(event, CallArguments) else reader.rest()
            return {"custom": {"input": text}} if text else None
        return {"function": {"arguments": event.text}} if isinstance(event, CallArguments) else None

    def _complete(self, index: int, turn: Turn) -> Json:
        message: Json = {"role": "assistant", "content": turn.text}
        if reasoning := turn.reasoning:
            message["reasoning_content"] = reasoning
        if calls := turn.calls:
            message["tool_calls"] = [self._call(call.name, call.text) for call in calls]
        return {"message": message, "logprobs": None}

    def _call(self, name: str, arguments: str) -> Json:
        if name in self._custom_tools:
            reader = InputReader()
            type, written = "custom", {"input": reader.feed(arguments) + reader.rest()}
        else:
            type, written = "function", {"arguments": arguments}
        return {"id": new_id("call_"), "type": type, type: {"name": name, **written}}
