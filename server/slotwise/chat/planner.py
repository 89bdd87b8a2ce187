"""Plans a reply on the web side, so that whatever can be refused is refused before it starts."""

from collections.abc import Sequence

from msgspec.structs import replace

from slotwise.chat.families.frames import Format
from slotwise.chat.grammars.answers import answer_grammar, prose_grammar, reasoning_grammar
from slotwise.chat.grammars.calls import call_grammar
from slotwise.chat.grammars.faults import in_time, input_fault
from slotwise.chat.memo import memoized
from slotwise.chat.spec import Grammar, Region, ReplySpec
from slotwise.chat.templates.tidying import Said
from slotwise.core.errors import FieldError, RequestError
from slotwise.core.messages import ChatRequest, Constraint, Tool

_call_grammar = memoized(call_grammar, 2**24, lambda grammar: len(grammar.text))


def plan_completion(constraint: Constraint, stop: tuple[str, ...]) -> ReplySpec:
    if not _is_set(constraint):
        return ReplySpec(stop)
    with in_time():
        grammar = answer_grammar(constraint)
    return ReplySpec(stop, grammars={Region.ANSWER: grammar}, constrained=True)


def plan_chat(
    format: Format, request: ChatRequest, prefill: Said, opening: str, budget_message: str
) -> ReplySpec:
    """`opening` is the generation prompt, which ends with the `prefill`."""
    budget = request.thinking.budget
    spec = replace(
        _starting(format, opening, prefill),
        stop=request.stop,
        reasoning_format=request.thinking.format or "deepseek",
        budget=None if budget is None or budget < 0 else budget,
        budget_message=budget_message if budget else "",
    )
    with in_time(len(request.tools)):
        return _steered(spec, format, request, prefill.answer or "", opening)


def _is_set(constraint: Constraint) -> bool:
    return constraint.schema is not None or constraint.gbnf is not None


def _starting(format: Format, opening: str, prefill: Said) -> ReplySpec:
    if prefill.answer:
        return ReplySpec((), format, Region.ANSWER, preceding=prefill.answer[-1])
    if prefill.reasoning and opening.rstrip().endswith(prefill.reasoning.rstrip()):
        return ReplySpec((), format, Region.REASONING, preceding=prefill.reasoning[-1])
    opened, closed = opening.rfind(format.reasoning.open), opening.rfind(format.reasoning.close)
    if opened > closed:
        return ReplySpec((), format, Region.REASONING, opened_with=opening[opened:])
    return ReplySpec((), format, trim=closed >= 0 and not format.resume)


def _steered(
    spec: ReplySpec, format: Format, request: ChatRequest, prefill: str, opening: str
) -> ReplySpec:
    choice, tools = request.tool_choice, _callable(request)
    required = choice.mode == "required"
    verbatim = _is_set(request.constraint) and not required
    thinks = spec.start is Region.LEAD and format.thinks and not spec.trim and spec.budget != 0
    # The prompt may hold the answer's header already.
    entered = bool(prefill or (format.text.open and opening.endswith(format.text.open)))
    grammars = {}
    if verbatim:
        lead = not entered and (thinks or spec.start is Region.REASONING or bool(format.text.open))
        lead_format = format if lead else None
        grammars[Region.ANSWER] = answer_grammar(request.constraint, lead_format, prefill)
        spec = replace(spec, verbatim=True, thinks=thinks, trim=lead)
        tools = [] if prefill else tools
        if not lead and not tools:
            spec = replace(spec, start=Region.ANSWER)
    elif request.tools and not tools:
        grammars[Region.ANSWER] = prose_grammar(format, entered)
    constrained = required or bool(grammars)
    if constrained and thinks:
        grammars[Region.REASONING] = reasoning_grammar(format)
    if tools:
        several = choice.parallel and choice.name is None
        # Held to the names on offer, a call to a missing tool would become a call to another one.
        others = not (constrained or choice.restricted or all(tool.strict for tool in tools))
        calls = _call_grammar(format, tools, several=several, whole=constrained, others=others)
        grammars[Region.CALLS] = Grammar(calls.text)
        spec = replace(
            spec,
            tools=calls.types,
            inputs=_inputs(tools),
            single_call=not several,
            strict=any(tool.strict for tool in tools),
            other_tools=others,
            preceding="\n" if required else spec.preceding,
        )
    return replace(spec, grammars=grammars, constrained=constrained)


def _callable(request: ChatRequest) -> list[Tool]:
    """The tools that `tool_choice` leaves. Of two with one name, the later counts."""
    choice, named = request.tool_choice, {tool.name: tool for tool in request.tools if tool.name}
    if choice.name is not None and choice.name not in named:
        raise FieldError("tool_choice", f"no tool is called {choice.name!r}")
    if choice.mode == "required" and not named:
        raise FieldError("tool_choice", "a call is required, but no tool is given")
    if choice.mode == "none":
        return []
    return list(named.values()) if choice.name is None else [named[choice.name]]


def _inputs(tools: Sequence[Tool]) -> dict[str, str]:
    grammars = {tool.name: tool.input_grammar for tool in tools if tool.input_grammar is not None}
    for name, grammar in grammars.items():
        if cause := input_fault(grammar):
            raise RequestError(f"tools.{name}: its grammar cannot be used: {cause}", param="tools")
    return grammars
