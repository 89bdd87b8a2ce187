"""Where a stateful model's prompt gets checkpoints: wherever a later prompt is likely to part.

A lasting mark stays useful as a conversation grows. The others are superseded by the next turn's.
"""

from bisect import bisect_right
from itertools import islice

from slotwise.core.messages import Prompt

Marks = dict[int, bool]  # position: whether it is lasting

NEAR = 16  # tokens; computing these again is cheaper than a checkpoint
_LOOSE_END = 4  # tokens at the end of raw text, which may merge with what is appended


def choose(prompt: Prompt, spacing: int, most: int | None) -> Marks:
    length = len(prompt.tokens)
    end = prompt.reply_at if prompt.reply_at and prompt.reply_at < length else length - _LOOSE_END
    starts = [offset for offset, _ in prompt.messages]
    spoken = [at for at, role in prompt.messages if role not in ("system", "developer")]
    users = [index for index, (_, role) in enumerate(prompt.messages) if role == "user"]
    # Templates drop the thoughts that followed the last user turn as soon as there is a new one.
    last_user = starts[users[-1] : users[-1] + 2] if users else []
    routine = _thinned(_routine(starts, end, spacing))
    by_value = [end, *spoken[:1], *reversed(last_user), *reversed(starts[-2:]), *reversed(routine)]
    marks = {at: at in spoken[:1] for at in by_value if NEAR <= at < length}
    return dict(islice(marks.items(), most))


def _routine(starts: list[int], end: int, spacing: int) -> list[int]:
    """At message boundaries, or inside a message that is several times the spacing."""
    found, stride = [0], 4 * max(spacing, 512)
    for start in [*starts, end]:
        found += range(found[-1] + stride, start - spacing, stride)
        if start - found[-1] >= max(spacing, 1) and start != end:
            found.append(start)
    return found[1:]


def _thinned(marks: list[int]) -> list[int]:
    """The further from the end, the further apart. A longer prompt keeps a subset of them."""
    strides = (1 << (behind // 2 + 1).bit_length() - 1 for behind in reversed(range(len(marks))))
    return [at for n, (at, step) in enumerate(zip(marks, strides, strict=True), 1) if n % step == 0]


def parting(prompt: Prompt, known: int) -> Marks:
    """Where two prompts did part, others will. Not so where a reply came back reworded."""
    replies = [index for index, (_, role) in enumerate(prompt.messages) if role == "assistant"]
    if known >= len(prompt.tokens) - 1 or replies[-1:] == [message_at(prompt, known)]:
        return {}
    return {known: True}


def ahead(marks: Marks, position: int) -> Marks:
    """Those still worth taking after `position`, in order. A mark stands in for those near it."""
    kept: Marks = {}
    for at in sorted(marks):
        if at >= position + NEAR:
            kept[position := at] = marks[at]
        elif position in kept:
            kept[position] |= marks[at]
    return kept


def message_at(prompt: Prompt, position: int) -> int:
    """The index of the message that holds a token, or -1."""
    return bisect_right(prompt.messages, position, key=lambda message: message[0]) - 1
