"""Turns the reasoning flags and a request's fields into template variables and a budget."""

from typing import Any, NamedTuple

from slotwise.chat.templates.adapter import TemplateAdapter
from slotwise.core.errors import RequestError
from slotwise.core.messages import ChatRequest, Json
from slotwise.core.settings import Settings

# The part of a reply that each effort may spend on reasoning, if the template has no use for it.
SHARES = {"minimal": 0.1, "low": 0.2, "medium": 0.5, "high": 0.8, "xhigh": 0.9, "max": 0.9}
# The length of reply that a share is taken of, where nothing limits it.
LONG_REPLY = 16384

# The variables that turn thinking on and off, the most usual first.
SWITCHES: tuple[tuple[str, Any, Any], ...] = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_budget", -1, 0),
    ("disable_reasoning", False, True),
    ("reasoning", True, False),
)
EFFORT_NAMES = ("reasoning_effort", "reasoning_strength", "thinking_effort")


class Preference(NamedTuple):
    """What one party, the request or the server's flags, says about reasoning."""

    enabled: bool | None
    effort: str | None
    budget: int | None

    @property
    def thinks(self) -> bool | None:
        if self.enabled is False or self.effort == "none" or self.budget == 0:
            return False
        return True if self.enabled or self.effort or (self.budget or 0) > 0 else None


class Decision(NamedTuple):
    variables: Json
    budget: int = -1
    share: float | None = None  # of the reply, within the budget

    def tokens(self, max_tokens: int | None, room: int) -> int:
        """The budget, given the request's limit and what is left of the context."""
        if self.share is None:
            return self.budget
        share = int(self.share * min(LONG_REPLY if max_tokens is None else max_tokens, room))
        return share if self.budget < 0 else min(share, self.budget)


class Reasoner:
    def __init__(self, adapter: TemplateAdapter, settings: Settings) -> None:
        def probe(variables: Json) -> str:
            return adapter.probe("user", variables)

        self._switch: dict[bool, Json] = {}
        for name, yes, no in SWITCHES:
            if probe({name: yes}) != probe({name: no}) != "":
                self._switch = {True: {name: yes}, False: {name: no}}
                break
        # A switch that changes only the system prompt, in a template that has no place for
        # reasoning, is an option of a model that does not usually think. It keeps its default.
        on, off = (probe({"enable_thinking": value}).partition("mark00") for value in (True, False))
        self._thinks_unasked = adapter.shows_reasoning or on[0] == off[0] or on[2] != off[2]
        self._adapter = adapter
        self._nonsense = probe(_effort("unheard of"))
        self._refused = {level for level in SHARES if not probe(_effort(level))}
        self.levels = [level for level in ("none", *SHARES) if self._knows(level)]
        self._preserve = settings.reasoning_preserve is not False
        self._defaults = settings.chat_template_kwargs
        enabled = {"on": True, "off": False}.get(settings.reasoning)
        stated = Preference(enabled, settings.reasoning_effort, settings.reasoning_budget)
        self._flags = self._completed(stated, self._defaults)

    def decide(self, request: ChatRequest) -> Decision:
        asked = request.thinking
        stated = Preference(asked.enabled, asked.effort, asked.budget)
        wanted = self._completed(stated, request.template_kwargs)
        flags = self._flags
        if wanted.budget is not None or (wanted.thinks and flags.budget == 0):
            flags = flags._replace(budget=None)
        if wanted.thinks and flags.effort == "none":
            flags = flags._replace(effort=None)
        thinks = flags.thinks if wanted.thinks is None else wanted.thinks
        effort = wanted.effort or flags.effort
        default = None if effort or thinks is False else self._checked(asked.default_effort)
        variables = self._variables(thinks, effort or default, request.template_kwargs)
        if thinks is False:
            return Decision(variables, budget=0)
        if default and default not in self.levels and wanted.budget is None:
            limit = -1 if flags.budget is None else flags.budget
            return Decision(variables, limit, SHARES.get(default))
        # The request comes before the flags, and for each a budget comes before an effort.
        for party in (wanted, flags):
            if party.budget is not None and (party is wanted or party.budget >= 0):
                return Decision(variables, party.budget)
            if party.effort and party.effort == effort and effort not in self.levels:
                return Decision(variables, share=SHARES.get(effort))
        return Decision(variables)

    def _knows(self, effort: str) -> bool:
        """A template that makes the same of a level as of nonsense does not know that level."""
        return self._adapter.probe("user", _effort(effort)) not in ("", self._nonsense)

    def _completed(self, wanted: Preference, kwargs: Json) -> Preference:
        """Fills a preference in from the template variables that mean the same, and checks it."""
        enabled, effort = kwargs.get("enable_thinking"), kwargs.get("reasoning_effort")
        if not isinstance(enabled, bool | None):
            message = "enable_thinking must be true or false"
            raise RequestError(message, param="chat_template_kwargs")
        effort = self._checked(wanted.effort or (effort if isinstance(effort, str) else None))
        enabled = enabled if wanted.enabled is None else wanted.enabled
        return Preference(enabled, effort, wanted.budget)

    def _checked(self, effort: str | None) -> str | None:
        if effort and effort not in ("none", *SHARES) and not self._knows(effort):
            message = f"reasoning_effort must be one of none, {', '.join(SHARES)}"
            raise RequestError(message, param="reasoning_effort")
        return effort or None

    def _variables(self, thinks: bool | None, effort: str | None, kwargs: Json) -> Json:
        given = self._defaults | kwargs
        keep = bool(given.get("preserve_reasoning", self._preserve))
        variables: Json = dict.fromkeys(("preserve_reasoning", "preserve_thinking"), keep)
        for name in ("clear_thinking", "truncate_history_thinking", "drop_thinking"):
            variables[name] = not keep
        variables |= self._defaults
        if thinks is not None:
            variables |= self._switch.get(thinks, {})
        variables |= kwargs
        if thinks is not None or self._thinks_unasked:
            variables["enable_thinking"] = thinks is not False
        if isinstance(variables.get("reasoning_effort"), str):
            del variables["reasoning_effort"]
        if effort and (level := self._level(effort)):
            variables |= _effort(level)
        return variables

    def _level(self, effort: str) -> str | None:
        """What to tell the template. In place of a level that it refuses, the next one up."""
        if effort == "none":
            return effort if effort in self.levels else None
        if effort not in self._refused:
            return effort
        levels = [level for level in self.levels if level in SHARES]
        higher = (level for level in levels if SHARES[level] >= SHARES[effort])
        return next(higher, levels[-1] if levels else None)


def _effort(level: str) -> Json:
    return dict.fromkeys(EFFORT_NAMES, level)
