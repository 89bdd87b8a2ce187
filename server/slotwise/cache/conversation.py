"""What a slot ran last: that is what saving it saves, and erasing it erases.

Replies are sent back reworded and messages are edited, so a conversation leaves branches in the
cache. They all start with its first prompt, by which it is known.
"""

from msgspec import Struct, field

from slotwise.cache.checkpoints import LOOSE_END, NEAR
from slotwise.cache.tokens import Tokens, common, pack
from slotwise.core.images import PromptImage
from slotwise.core.messages import Prompt


class Conversation(Struct, frozen=True):
    tokens: Tokens = field(default_factory=pack)
    salt: str = ""
    opening: int = 0  # the length of its first prompt; 0 if that is only a prefix for others
    last_used: float = 0.0
    images: tuple[PromptImage, ...] = ()  # of its last prompt, which its tokens may stop short of

    def shares(self, tokens: Tokens, salt: str) -> int:
        return common(self.tokens, tokens) if salt == self.salt else 0

    def includes(self, tokens: Tokens, salt: str) -> bool:
        """Whether these tokens are one of its turns or branches."""
        return 0 < self.opening <= self.shares(tokens, salt)

    def followed_by(self, prompt: Prompt, tokens: Tokens, salt: str, now: float) -> "Conversation":
        """What the slot holds once it has computed `tokens` for a prompt."""
        if not tokens:
            return self
        length = len(prompt.tokens)
        if first_reply := _first_reply(prompt):
            opening = first_reply
        elif self.includes(tokens, salt):  # raw text shows no turns, but the slot has seen them
            opening = self.opening
        elif len(tokens) > length:
            opening = length - LOOSE_END if length > NEAR else length
        else:
            opening = 0
        return Conversation(tokens, salt, opening, now, prompt.images)


def _first_reply(prompt: Prompt) -> int | None:
    """Where the answer to the first question starts, or is about to."""
    asked = False
    for start, role in prompt.messages:
        if asked and role == "assistant":
            return start
        asked |= role == "user"
    return prompt.reply_at if asked else None
