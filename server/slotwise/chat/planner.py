"""Plans a reply on the web side, so that whatever can be refused is refused before it starts."""

from slotwise.chat.frames import Format
from slotwise.chat.reply import Region, ReplySpec
from slotwise.core.messages import ChatRequest, Constraint
from slotwise.core.vocabulary import Vocabulary


class Planner:
    def __init__(self, vocabulary: Vocabulary, format: Format | None = None) -> None:
        self._format = format

    def completion(self, constraint: Constraint, stop: tuple[str, ...]) -> ReplySpec:
        return ReplySpec(stop)

    def chat(self, request: ChatRequest, opening: str, *, budget_message: str = "") -> ReplySpec:
        assert self._format
        thought = self._format.thought
        opened = opening.rfind(thought.open) > opening.rfind(thought.close)
        return ReplySpec(
            request.stop,
            self._format,
            Region.THOUGHT if opened else Region.LEAD,
            reasoning_format=request.thinking.format or "deepseek",
        )
