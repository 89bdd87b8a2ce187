"""POST /infill: a fill-in-the-middle prompt, token for token as llama-server builds it."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from msgspec import Meta, Struct

from slotwise.core.errors import RequestError
from slotwise.core.vocabulary import Fim, Vocabulary
from slotwise.protocols import limits
from slotwise.protocols.knobs import check_token
from slotwise.protocols.native.completion import NativeKnobs

Pieces = Sequence[str | int]

_REPLY_ROOM = 256  # tokens that other files must leave free


class Snippet(Struct):
    text: str
    filename: str | None = None


class InfillBody(NativeKnobs, kw_only=True):
    input_prefix: str | list[int | str]
    input_suffix: str | list[int | str]
    input_extra: Annotated[list[Snippet], Meta(max_length=limits.MESSAGES)] | None = None
    prompt: str | None = None  # the start of the line being completed

    def tokens(self, vocabulary: Vocabulary, fim: Fim, n_ctx: int, n_batch: int) -> list[int]:
        """The text around the cursor fills one batch at most, and other files what is left.

        Editors send whole files on every key, so what is farthest from the cursor is left out.
        """
        if fim.prefix is None or fim.suffix is None or fim.middle is None:
            message = "this model has no fill-in-the-middle tokens; /infill needs a code model"
            raise RequestError(message, status=501)
        quarter = min(n_batch, n_ctx // 2) // 4
        line = _Text(vocabulary, self.prompt or "", "prompt", markers=True).first(n_ctx)
        before = _Text(vocabulary, self.input_prefix, "input_prefix").last(3 * quarter)
        after = _Text(vocabulary, self.input_suffix, "input_suffix").first(quarter - 2 - len(line))
        others = _Text(vocabulary, list(self._other_files(fim)), "input_extra")
        return [
            *others.last(n_ctx - 4 * quarter - _REPLY_ROOM),
            *([vocabulary.bos] if vocabulary.adds_bos and vocabulary.bos is not None else []),
            *(fim.prefix, *before, *line),
            *(fim.suffix, *after),
            fim.middle,
        ]

    def _other_files(self, fim: Fim) -> Iterator[str | int]:
        if fim.repository is not None:
            yield from (fim.repository, "myproject\n")
        for snippet in self.input_extra or ():
            if fim.separator is None:
                yield "\n\n--- snippet ---\n\n"
            else:
                name = "tmp" if snippet.filename is None else snippet.filename
                yield from (fim.separator, f"{name}\n")
            yield snippet.text
        if fim.separator is not None:
            yield from (fim.separator, "filename\n")


class _Text:
    """Text and token ids, of which only one end is tokenized."""

    def __init__(
        self, vocabulary: Vocabulary, pieces: str | Pieces, param: str, markers: bool = False
    ) -> None:
        self._vocabulary = vocabulary
        self._pieces = [pieces] if isinstance(pieces, str) else pieces
        self._param = param
        self._markers = markers

    def first(self, count: int) -> list[int]:
        return self._take(count, 1)

    def last(self, count: int) -> list[int]:
        return self._take(count, -1)

    def _take(self, count: int, direction: int) -> list[int]:
        vocabulary = self._vocabulary
        enough = min(2 * count * vocabulary.longest_piece, limits.TOKENIZE_BYTES)
        taken: list[int] = []
        for piece in self._pieces[::direction]:
            if len(taken) >= count:
                break
            if isinstance(piece, int):
                taken.append(check_token(piece, vocabulary, self._param))
            else:
                end = piece[:enough] if direction > 0 else piece[-enough:]
                taken += vocabulary.tokenize(end, parse_special=self._markers)[::direction]
        return taken[: max(count, 0)][::direction]
