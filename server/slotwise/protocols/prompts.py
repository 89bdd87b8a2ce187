"""A prompt with no chat template: text, token ids and images, for one reply or several."""

from msgspec import Struct

from slotwise.core.errors import FieldError
from slotwise.core.images import MARKER, Media
from slotwise.protocols import limits
from slotwise.protocols.writer import RawPrompt


class PromptObject(Struct):
    prompt_string: str
    multimodal_data: list[str] | None = None


PromptField = str | PromptObject | list[int | str | PromptObject | list[int | str]]


def raw_prompts(
    field: PromptField, param: str = "prompt", most: int = limits.CHOICES, *, images: bool = False
) -> tuple[RawPrompt, ...]:
    """A list with a token id in it is one prompt; any other list is several."""
    items = field if isinstance(field, list) else [field]
    if not images and any(isinstance(it, PromptObject) and it.multimodal_data for it in items):
        raise FieldError(param, "multimodal_data is not supported in this kind of request")
    if not isinstance(field, list):
        return (_prompt(field, param),)
    if not field:
        raise FieldError(param, "the list is empty")
    if not any(isinstance(item, int) for item in field):
        if len(field) > most:
            raise FieldError(param, f"over {most} {param}s")
        return tuple(_prompt(item, f"{param}[{i}]") for i, item in enumerate(field))
    return ([piece for i, item in enumerate(field) for piece in _prompt(item, f"{param}[{i}]")],)


def _prompt(item: int | str | PromptObject | list[int | str], at: str) -> RawPrompt:
    if not isinstance(item, PromptObject):
        return item if isinstance(item, list) else (item,)
    if not (sources := item.multimodal_data):
        return (item.prompt_string,)
    if (count := item.prompt_string.count(MARKER)) != len(sources):
        raise FieldError(
            f"{at}.prompt_string", f"it has {count} of {MARKER} for {len(sources)} images"
        )
    first, *texts = item.prompt_string.split(MARKER)
    pieces = [first]
    for index, (source, text) in enumerate(zip(sources, texts, strict=True)):
        pieces += [Media("image", source, f"{at}.multimodal_data[{index}]"), text]
    return pieces
