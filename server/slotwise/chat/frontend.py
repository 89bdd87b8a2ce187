"""How one model is spoken to: from a chat request to token ids and a plan for reading the reply."""

from collections.abc import Mapping

from msgspec.structs import replace

from slotwise.chat.families.detection import detect
from slotwise.chat.families.frames import THINK, literals
from slotwise.chat.media import log_omissions
from slotwise.chat.planner import plan_chat
from slotwise.chat.spec import ReplySpec
from slotwise.chat.templates import repairs, sources, tool_prompt
from slotwise.chat.templates.jinja import in_time
from slotwise.chat.templates.opening import Rendered, TurnOpener, continue_turn
from slotwise.chat.templates.thinking import Decision, Reasoner
from slotwise.chat.templates.tidying import Said, as_text, said, tidy
from slotwise.chat.tokens.encoding import Encoder
from slotwise.chat.tokens.quoting import unquote
from slotwise.core.errors import RequestError, StartupError
from slotwise.core.messages import ChatRequest, Json, Message, Prompt, Thinking, Tool
from slotwise.core.settings import Settings
from slotwise.core.text import well_formed
from slotwise.core.vocabulary import Vocabulary


class ChatFrontend:
    """Any number of threads may share one."""

    def __init__(
        self, vocabulary: Vocabulary, metadata: Mapping[str, str], settings: Settings
    ) -> None:
        self._settings = settings
        self.template_name, self._adapter = sources.choose(vocabulary, metadata, settings)
        self.template_source = self._adapter.template.source
        self._implicit_bos = self._adapter.template.bos if vocabulary.adds_bos else ""
        try:
            self._reasoner = Reasoner(self._adapter, settings)
        except RequestError as error:
            raise StartupError(error.message) from None
        self.format = detect(self._render_natively, self.template_source, settings.chat_format)
        self._opener = TurnOpener(self._adapter)
        self._inlines_reasoning = self._adapter.leaves_reasoning_in_text(self.format.reasoning)
        markup = literals((self.format, repairs.RESULT, THINK))
        self._encoder = Encoder(vocabulary, self._adapter, markup)

    @property
    def capabilities(self) -> Json:
        """What the template does by itself, under llama-server's names."""
        adapter = self._adapter
        return {
            "supports_string_content": not adapter.shape.parts,
            "supports_typed_content": adapter.shape.parts,
            "supports_tools": adapter.lists_tools,
            "supports_tool_calls": adapter.shows_calls,
            "supports_parallel_tool_calls": adapter.shows_calls
            and not adapter.needs(repairs.one_call_a_turn),
            "supports_object_arguments": adapter.shows_calls and not adapter.shape.text_arguments,
            "supports_system_role": not adapter.needs(repairs.system_into_user),
            "supports_reasoning_effort": bool(self._reasoner.levels),
            "reasoning_effort_levels": self._reasoner.levels,
        }

    def render(self, request: ChatRequest) -> str:
        """The prompt as text, without the BOS that tokenizing it would add."""
        with in_time():
            rendered, _ = self._render(*self._read(request))
        return unquote("".join(rendered)).removeprefix(self._implicit_bos)

    def prepare(
        self, request: ChatRequest, *, max_tokens: int | None, n_ctx: int, salt: str | None = None
    ) -> tuple[Prompt, ReplySpec]:
        """Requests with the same `salt` share the work of tokenizing what they have in common."""
        request, prefill = self._read(request)
        self._encoder.refuse_by_length(request.messages, n_ctx)
        with in_time():
            (past, opening), decision = self._render(request, prefill)
        first = request.messages[0].role
        prompt = self._encoder.encode(past + opening, len(past), first, n_ctx, salt, request.images)
        thinking = Thinking(
            budget=decision.tokens(max_tokens, n_ctx - len(prompt.tokens)),
            format=request.thinking.format or self._settings.reasoning_format,
        )
        request, prefill = replace(request, thinking=thinking), prefill or Said("", None)
        message = self._settings.reasoning_budget_message
        return prompt, plan_chat(self.format, request, prefill, unquote(opening), message)

    def _read(self, request: ChatRequest) -> tuple[ChatRequest, Said | None]:
        """The request with a tidy history, and apart from that, the start of the reply."""
        if not request.messages:
            raise RequestError("messages must not be empty", param="messages")
        log_omissions(request)
        between = self._adapter.between_parts
        *earlier, last = messages = [as_text(m, between) for m in request.messages]
        prefill = None
        if last.calls and request.add_generation_prompt:  # no model writes two turns running
            messages += [Message("tool", call_id=call.id) for call in last.calls]
        elif last.role == "assistant" and not last.calls:
            if not (last.content or last.reasoning):
                messages = earlier
            elif self._settings.prefill_assistant and request.add_generation_prompt:
                messages, prefill = earlier, said(last, self.format.reasoning)
        tidied = tidy(messages, self.format.reasoning) or [Message("user")]
        return replace(request, messages=tuple(tidied)), prefill

    def _render(self, request: ChatRequest, prefill: Said | None) -> tuple[Rendered, Decision]:
        quoter, adapter = self._encoder.quoter, self._adapter
        request = quoter.request(request)
        decision = self._reasoner.decide(request)
        variables = decision.variables
        listed = [tool for tool in request.tools if not tool.deferred]
        messages, tools = self._spoken(request.messages, listed)
        if self._inlines_reasoning and decision.budget != 0 and variables["preserve_reasoning"]:
            messages = [repairs.reasoning_as_text(m, self.format.reasoning) for m in messages]
        if not request.add_generation_prompt:
            rendered = Rendered(adapter.render(messages, tools, variables, False))
        else:
            rendered = self._opener.open(messages, tools, variables)
        if prefill:
            quoted = Said(*map(quoter.value, prefill))
            rendered = continue_turn(adapter, rendered, quoted, variables, self.format.reasoning)
        # Half a pair can still arrive as an escape inside a past call's arguments.
        return Rendered(*map(well_formed, rendered)), decision

    def _spoken(
        self, messages: repairs.Messages, tools: list[Tool]
    ) -> tuple[repairs.Messages, list[Tool]]:
        """Writes out as text whatever the template cannot say about tools."""
        adapter, generic = self._adapter, self.format.generic
        if generic or not adapter.shows_calls:
            messages = tool_prompt.calls_as_text(messages, self.format.calls)
        if generic or not adapter.shows_results:
            messages = tool_prompt.results_as_text(messages)
        if tools and (generic or not adapter.lists_tools):
            return tool_prompt.with_tool_list(messages, tools, self.format.calls), []
        return messages, tools

    def _render_natively(self, request: ChatRequest) -> str:
        variables, opened = self._reasoner.decide(request).variables, request.add_generation_prompt
        return self._adapter.render(request.messages, request.tools, variables, opened)
