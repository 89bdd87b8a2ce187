"""The shapes of a `prompt` field."""

from msgspec import Struct

from slotwise.core.errors import RequestError
from slotwise.protocols import limits
from slotwise.protocols.exchange import RawPrompt


class PromptObject(Struct):
    prompt_string: str
    multimodal_data: list[str] | None = None


PromptField = str | PromptObject | list[int | str | PromptObject | list[int | str]]


def raw_prompts(
    field: PromptField, param: str = "prompt", most: int = limits.CHOICES
) -> tuple[RawPrompt, ...]:
    """A list with a token id in it is one prompt; any other list is several."""
    if not isinstance(field, list):
        return (_one(field, param),)
    if not field:
        raise RequestError(f"{param}: the list is empty", param=param)
    if not any(isinstance(item, int) for item in field):
        if len(field) > most:
            raise RequestError(f"{param}: over {most} {param}s", param=param)
        return tuple(_one(item, param) for item in field)
    return ([piece for item in field for piece in _one(item, param)],)


def _one(item: int | str | PromptObject | list[int | str], param: str) -> RawPrompt:
    if not isinstance(item, PromptObject):
        return item if isinstance(item, list) else (item,)
    if item.multimodal_data:
        message = f"{param}: multimodal_data is not supported; this server reads text only"
        raise RequestError(message, param=param)
    return (item.prompt_string,)
