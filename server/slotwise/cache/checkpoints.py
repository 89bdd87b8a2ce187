"""Where a stateful model's prompt gets checkpoints: wherever a later prompt is likely to diverge.

A pinned one stays useful as a conversation grows. The others are superseded by the next turn's.
"""

from bisect import bisect_right
from itertools import islice

from slotwise.core.messages import Prompt

Checkpoints = dict[int, bool]  # position: whether it is pinned

NEAR = 16  # tokens; computing these again is cheaper than a checkpoint
LOOSE_END = 4  # tokens at the end of raw text, which may merge with what is appended
_ODDS, _AGENTS_ODDS = 4, 16  # one in so many checkpoints that are not pinned is taken to be used


def choose(prompt: Prompt, spacing: int, most: int | None) -> Checkpoints:
    length = len(prompt.tokens)
    end = prompt.reply_at if prompt.reply_at and prompt.reply_at < length else length - LOOSE_END
    starts = [offset for offset, _ in prompt.messages]
    after_system = [at for at, role in prompt.messages if role not in ("system", "developer")][:1]
    users = [index for index, (_, role) in enumerate(prompt.messages) if role == "user"]
    # Templates drop the reasoning that followed the last user turn as soon as there is a new one.
    last_user = starts[users[-1] : users[-1] + 2] if users else []
    routine = _thinned(_routine(starts, end, spacing))
    by_value = [
        end,
        *_after_image(prompt),
        *after_system,
        *last_user[::-1],
        *starts[-2:][::-1],
        *routine[::-1],
    ]
    chosen = {at: at in after_system for at in by_value if NEAR <= at < length}
    return dict(islice(chosen.items(), most))


def _after_image(prompt: Prompt) -> list[int]:
    """Where another question about the last image would start."""
    return [image.end for image in prompt.images[-1:]]


def _routine(starts: list[int], end: int, spacing: int) -> list[int]:
    """At message boundaries, or inside a message that is several times the spacing."""
    found, stride = [0], 4 * max(spacing, 512)
    for start in [*starts, end]:
        found += range(found[-1] + stride, start - spacing, stride)
        if start - found[-1] >= max(spacing, 1) and start != end:
            found.append(start)
    return found[1:]


def _thinned(positions: list[int]) -> list[int]:
    """All of the last two, every second of the four before, every fourth of the eight before..."""
    kept, stride = [], 1
    for behind in range(len(positions)):
        if behind + 2 >= 4 * stride:
            stride *= 2
        number = len(positions) - behind  # from the start, so a longer prompt keeps a subset
        if number % stride == 0:
            kept.append(positions[number - 1])
    return kept[::-1]


def at_divergence(prompt: Prompt, known: int) -> Checkpoints:
    """Where two prompts did diverge, others will, unless it was only a reply sent back reworded."""
    replies = [index for index, (_, role) in enumerate(prompt.messages) if role == "assistant"]
    if known >= len(prompt.tokens) - 1 or replies[-1:] == [message_at(prompt, known)]:
        return {}
    return {known: True}


def affordable(
    wanted: Checkpoints, prompt: Prompt, position: int, last: int, price: int
) -> Checkpoints:
    """Without those from `position` on that save too few tokens over the checkpoint before them,
    which at first is at `last`. The price is in tokens too.
    """
    # An agent that has sent its last reply back unchanged, with results alone, will do so again.
    grows = {role for _, role in prompt.messages[message_at(prompt, position + NEAR) :]} == {"tool"}
    odds = _AGENTS_ODDS if grows else _ODDS
    # An image costs far more than its tokens, since it may have to be encoded again.
    needed = [] if grows else [max(wanted, default=0), *_after_image(prompt)]
    kept = {at: pinned for at, pinned in wanted.items() if at < position}
    for at in sorted(wanted.keys() - kept.keys()):
        if at - last >= price * (1 if wanted[at] else odds) or at in needed:
            kept[at], last = wanted[at], at
    return kept


def covered(wanted: Checkpoints, position: int) -> list[bool]:
    """For each of those that a checkpoint at `position` makes needless, whether it is pinned."""
    return [pinned for at, pinned in wanted.items() if 0 <= at - position < NEAR]


def ahead(wanted: Checkpoints, position: int) -> Checkpoints:
    """Those still worth taking after `position`, in order, with near ones merged."""
    kept: Checkpoints = {}
    for at in sorted(wanted):
        if at >= position + NEAR:
            kept[at], position = wanted[at], at
        elif position in kept:
            kept[position] |= wanted[at]
    return kept


def message_at(prompt: Prompt, position: int) -> int:
    """The index of the message that holds a token, or -1."""
    return bisect_right(prompt.messages, position, key=lambda message: message[0]) - 1
