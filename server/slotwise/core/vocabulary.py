"""What the rest of the server may ask of a model's vocabulary."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol


class Fim(NamedTuple):
    """The tokens of a fill-in-the-middle prompt, where the model has them."""

    prefix: int | None
    suffix: int | None
    middle: int | None
    pad: int | None
    repository: int | None
    separator: int | None


class Vocabulary(Protocol):
    size: int
    bos: int | None
    eos: int | None
    adds_bos: bool  # whether the model expects its prompts to start with `bos`
    fim: Fim

    @property
    def end_tokens(self) -> frozenset[int]:
        """Every token that ends a turn."""

    @property
    def specials(self) -> Mapping[str, int]:
        """Control and user-defined tokens, by their text."""

    @property
    def longest_piece(self) -> int:
        """The most bytes that one token stands for."""

    def is_control(self, token: int) -> bool:
        """Whether the token is one that prints as nothing, such as `<|im_end|>`."""

    def tokenize(
        self, text: str, *, add_special: bool = False, parse_special: bool = True
    ) -> list[int]:
        """User-defined tokens, such as `<think>`, are matched even without `parse_special`."""

    def tokenize_inner(self, text: str, *, parse_special: bool = True) -> list[int]:
        """As in the middle of a longer text, where no space is put before it."""

    def piece(self, token: int) -> bytes:
        """The token's bytes, with control tokens spelled out."""

    def detokenize(self, tokens: Iterable[int]) -> str: ...
