"""How one model is spoken to: from a chat request to token ids and a plan for reading the reply."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from slotwise.chat import repairs, sources, tool_prompt
from slotwise.chat.detection import detect
from slotwise.chat.encoding import Encoder
from slotwise.chat.opening import Rendered, continue_turn, open_turn
from slotwise.chat.planner import Planner
from slotwise.chat.quoting import unquote
from slotwise.chat.reply import ReplySpec
from slotwise.chat.thinking import Reasoner
from slotwise.chat.tidying import tidy
from slotwise.core.errors import RequestError, StartupError
from slotwise.core.messages import ChatRequest, Json, Message, Prompt, Thinking, Tool
from slotwise.core.settings import Settings
from slotwise.core.vocabulary import Vocabulary

SURROGATE = re.compile("[\ud800-\udfff]")


class Chat:
    """Nothing changes after load, so any number of threads may share one."""

    def __init__(
        self, vocabulary: Vocabulary, metadata: Mapping[str, str], settings: Settings
    ) -> None:
        self._settings = settings
        self.template_name, self._history = sources.choose(vocabulary, metadata, settings)
        self.template_source = self._history.template.source
        self._implicit_bos = self._history.template.bos if vocabulary.adds_bos else ""
        try:
            self._reasoner = Reasoner(self._history, settings)
        except RequestError as error:
            raise StartupError(error.message) from None
        self.format = detect(self._render_natively, self.template_source, settings.chat_format)
        self._thought = (self.format.thought.open, self.format.thought.close)
        self._planner = Planner(vocabulary, self.format)
        self._encoder = Encoder(vocabulary, self._history, [repr(self.format), "<tool_response>"])

    @property
    def capabilities(self) -> Json:
        """What the template does by itself, under llama-server's names."""
        history = self._history
        return {
            "supports_string_content": not history.shape.parts,
            "supports_typed_content": history.shape.parts,
            "supports_tools": history.lists_tools,
            "supports_tool_calls": history.shows_calls,
            "supports_parallel_tool_calls": history.shows_calls
            and not history.needs(repairs.one_call_a_turn),
            "supports_object_arguments": history.shows_calls and not history.shape.text_arguments,
            "supports_system_role": not history.needs(repairs.system_into_user),
            "supports_reasoning_effort": bool(self._reasoner.levels),
            "reasoning_effort_levels": self._reasoner.levels,
        }

    def render(self, request: ChatRequest) -> str:
        """The prompt as text, without the BOS that tokenizing it would add."""
        request = self._tidied(request)
        rendered = self._render(request, self._reasoner.decide(request).variables)
        return unquote("".join(rendered)).removeprefix(self._implicit_bos)

    def prepare(
        self, request: ChatRequest, *, max_tokens: int | None, n_ctx: int
    ) -> tuple[Prompt, ReplySpec]:
        request = self._tidied(request)
        decision = self._reasoner.decide(request)
        past, opening = self._render(request, decision.variables)
        prompt = self._encoder.encode(past + opening, len(past), request.messages[0].role, n_ctx)
        thinking = Thinking(
            budget=decision.tokens(max_tokens, n_ctx - len(prompt.tokens)),
            format=request.thinking.format or self._settings.reasoning_format,
        )
        # The planner takes a last assistant message for the start of the reply.
        messages = request.messages if self._continues(request) else (Message("user"),)
        reply = self._planner.chat(
            replace(request, messages=messages, thinking=thinking),
            unquote(opening),
            budget_message=self._settings.reasoning_budget_message,
        )
        return prompt, reply

    def _tidied(self, request: ChatRequest) -> ChatRequest:
        if not request.messages:
            raise RequestError("messages must not be empty", param="messages")
        messages = tidy(request.messages, self._thought)
        last = messages[-1]
        if last.role == "assistant" and not (last.content or last.reasoning or last.calls):
            messages.pop()
        return replace(request, messages=tuple(messages) or (Message("user"),))

    def _render(self, request: ChatRequest, variables: Json) -> Rendered:
        quoter, history = self._encoder.quoter, self._history
        try:
            messages = [quoter.message(message) for message in request.messages]
            tools = [quoter.tool(tool) for tool in request.tools]
            own = {name: variables[name] for name in request.template_kwargs if name in variables}
            variables = variables | quoter.value(own)
        except RecursionError:
            raise RequestError("tools or chat_template_kwargs are nested too deeply") from None
        if not request.add_generation_prompt:
            rendered = Rendered(history.render(*self._spoken(messages, tools), variables, False))
        elif self._continues(request):
            earlier = messages[:-1] or [Message("user")]
            opened = open_turn(history, *self._spoken(earlier, tools), variables)
            rendered = continue_turn(history, opened, messages[-1], variables, self._thought)
        else:
            rendered = open_turn(history, *self._spoken(messages, tools), variables)
        # Half a pair can still arrive as an escape inside a past call's arguments.
        return Rendered(*(SURROGATE.sub("\ufffd", text) for text in rendered))

    def _continues(self, request: ChatRequest) -> bool:
        last = request.messages[-1]
        allowed = self._settings.prefill_assistant and request.add_generation_prompt
        return allowed and last.role == "assistant" and not last.calls

    def _spoken(
        self, messages: repairs.Messages, tools: list[Tool]
    ) -> tuple[repairs.Messages, list[Tool]]:
        """Writes out as text whatever the template cannot say about tools."""
        history, generic = self._history, self.format.generic
        if generic or not history.shows_calls:
            messages = tool_prompt.calls_as_text(messages, self.format.calls)
        if generic or not history.shows_results:
            messages = tool_prompt.results_as_text(messages)
        if tools and (generic or not history.lists_tools):
            return tool_prompt.with_tool_list(messages, tools, self.format.calls), []
        return messages, tools

    def _render_natively(self, request: ChatRequest) -> str:
        variables = self._reasoner.decide(replace(request, thinking=_on(request))).variables
        return self._history.render(
            request.messages, request.tools, variables, request.add_generation_prompt
        )


def _on(request: ChatRequest) -> Thinking:
    return Thinking(enabled=request.thinking.enabled is not False)
