"""What every protocol does with a message's parts, as the models served read only text."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from slotwise.core.errors import RequestError
from slotwise.core.messages import Parts


class Media(Struct, frozen=True):
    """A part that is not text."""

    kind: str  # "image", "audio", "file"


def newest_user_message(roles: Sequence[str]) -> int | None:
    """The position of the last user message, unless the model has already replied to it."""
    for position in reversed(range(len(roles))):
        if roles[position] == "user":
            return position
        if roles[position] == "assistant":
            break
    return None


def join(parts: Iterable[str | Media], *, newest: bool, param: str) -> str:
    """One text. Media in the history becomes a note, so that the conversation can go on."""
    texts = []
    for part in parts:
        if isinstance(part, str):
            texts.append(part)
        elif newest:
            message = f"{param}: {part.kind} input is not supported; this server reads text only"
            raise RequestError(message, param=param)
        else:
            texts.append(f"[{part.kind} omitted: this model reads text only]")
    return Parts(*texts) if len(texts) > 1 else "".join(texts)
