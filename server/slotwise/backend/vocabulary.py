"""A model's tokens and metadata. Safe to use from several threads.

llama.cpp aborts on a token id outside the vocabulary, so every id is checked here first.
"""

import ctypes
import functools
import os
import re
import weakref
from collections.abc import Callable, Collection, Iterable
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Self

import llama_cpp
import numpy as np

from slotwise.backend import library
from slotwise.backend.overrides import KvOverride, as_metadata, kv_overrides
from slotwise.core.errors import StartupError
from slotwise.core.vocabulary import Fim

_SILENT = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_SPECIAL = _SILENT | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED

# llama.cpp gets long text a part at a time, for two reasons. Its time grows with the square of the
# special tokens in a call. And most of its pre-tokenizers run on std::regex, which recurses for
# each character of a match and overflows the stack on a long one. Every pattern in llama-vocab.cpp
# stays within a word, a phrase, or spaces and punctuation, so a block of one of these ends a part.
_RUN = re.compile(r"[^ \t\r\n]++|[^\r\n.,!?]++|[\W_]++")
_BLOCK, _LONGEST_PART = 2048, 16384  # characters
_OVERLAP = 256  # characters that two parts share at least: far more than a special token has
_SEAM_TRIES = 32


class Vocabulary:
    """Valid for as long as the model that it was made from."""

    def __init__(
        self, model: llama_cpp.llama_model_p, path: Path, overrides: Iterable[KvOverride] = ()
    ) -> None:
        self.path, self.overrides = path, tuple(overrides)  # for another process to load it
        pointer = llama_cpp.llama_model_get_vocab(model)
        if not pointer or llama_cpp.llama_vocab_type(pointer) == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
            raise StartupError("the model has no tokenizer, so it cannot read or write text")
        self.pointer: llama_cpp.llama_vocab_p = pointer
        self.metadata = _metadata(model) | as_metadata(self.overrides)
        self.size: int = llama_cpp.llama_vocab_n_tokens(pointer)
        self.bos = self._named(llama_cpp.llama_vocab_bos)
        self.eos = self._named(llama_cpp.llama_vocab_eos)
        self.mask = self._named(llama_cpp.llama_vocab_mask)
        self.adds_bos = self.bos is not None and llama_cpp.llama_vocab_get_add_bos(pointer)
        self.fim = Fim(
            self._named(llama_cpp.llama_vocab_fim_pre),
            self._named(llama_cpp.llama_vocab_fim_suf),
            self._named(llama_cpp.llama_vocab_fim_mid),
            self._named(llama_cpp.llama_vocab_fim_pad),
            self._named(llama_cpp.llama_vocab_fim_rep),
            self._named(llama_cpp.llama_vocab_fim_sep),
        )
        self._pieces: dict[int, bytes] = {}

    @classmethod
    def load(cls, path: Path, overrides: Collection[KvOverride] = ()) -> Self:
        """The vocabulary alone: no weights are read, and no device is opened."""
        no_devices = (ctypes.c_void_p * 1)()
        params = llama_cpp.llama_model_default_params()
        params.vocab_only = True
        params.devices = ctypes.addressof(no_devices)
        params.kv_overrides = kv_overrides(overrides)
        with library.listening() as log:
            model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not model:
            raise StartupError(f"cannot load {path}: {log.cause}")
        vocabulary = cls(model, path, overrides)
        # Not at exit, when a thread may still be tokenizing.
        weakref.finalize(vocabulary, llama_cpp.llama_model_free, model).atexit = False
        return vocabulary

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        ends = functools.partial(llama_cpp.llama_vocab_is_eog, self.pointer)
        return frozenset(filter(ends, range(self.size)))

    @functools.cached_property
    def specials(self) -> dict[str, int]:
        return {
            self.piece(token).decode(errors="replace"): token
            for token in range(self.size)
            if llama_cpp.llama_vocab_get_attr(self.pointer, token) & _SPECIAL
        }

    @functools.cached_property
    def suppressed(self) -> tuple[int, ...]:
        """Tokens that the model's makers say must never be sampled."""
        count = ctypes.c_int32()
        tokens = llama_cpp.llama_vocab_get_suppress_tokens(self.pointer, ctypes.pointer(count))
        return tuple(tokens[i] for i in range(count.value)) if tokens else ()

    @functools.cached_property
    def longest_piece(self) -> int:
        # Given no room, the call returns the size that it needs, negated.
        spell: Callable[..., int] = llama_cpp.llama_token_to_piece
        return -min(spell(self.pointer, token, b"", 0, 0, True) for token in range(self.size))

    def check(self, tokens: Collection[int]) -> None:
        """Raise ValueError unless every id is in the vocabulary."""
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.size:
                raise ValueError(f"token ids run from 0 to {self.size - 1}, got {token}")

    def is_control(self, token: int) -> bool:
        self.check((token,))
        return bool(llama_cpp.llama_vocab_get_attr(self.pointer, token) & _SILENT)

    def tokenize(
        self, text: str, *, add_special: bool = False, parse_special: bool = True
    ) -> list[int]:
        is_bpe = llama_cpp.llama_vocab_type(self.pointer) == llama_cpp.LLAMA_VOCAB_TYPE_BPE
        cuts = [
            end
            for end in range(_BLOCK, len(text), _BLOCK)
            if end % _LONGEST_PART == 0 or (is_bpe and _RUN.fullmatch(text, end - _BLOCK, end))
        ]
        # A DNA model's k-mers depend on a tag far back, and its pre-tokenizer needs no std::regex.
        if not cuts or self.metadata.get("tokenizer.ggml.model") == "hybriddna":
            return self._tokenize(text, add_special, parse_special)
        tokens = self._tokenize(text[: cuts[0]], False, parse_special)
        for cut, end in pairwise([*cuts, len(text)]):
            start, n_skipped, n_replaced = self._seam(text, cut, tokens, parse_special)
            part = self._tokenize(text[start:end], False, parse_special)
            tokens[len(tokens) - n_replaced :] = part[n_skipped:]
        added, n_bos = self._tokenize("", add_special, False), int(self.adds_bos)
        return added[:n_bos] + tokens + added[n_bos:]

    def _seam(self, text: str, cut: int, tokens: list[int], special: bool) -> tuple[int, int, int]:
        """A place before the cut from which tokenizing falls into step with the `tokens` so far.

        Also returns how many tokens it takes to do so, and how many it then repeats.
        """
        sizes = accumulate(len(self.piece(token)) for token in reversed(tokens[-_OVERLAP:]))
        likely = next((size for size in sizes if _OVERLAP <= size < _BLOCK // 2), _OVERLAP)
        for overlap in range(likely, likely + _SEAM_TRIES):
            again = self._tokenize(text[cut - overlap : cut], False, special)
            n_skipped = min(3, len(again) // 4)
            n_repeated = len(again) - n_skipped
            if again[n_skipped:] == tokens[-n_repeated:]:
                return cut - overlap, n_skipped, n_repeated
        return cut, 0, 0

    def _tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        data = text.encode(errors="replace")
        room = len(data) + 8  # nearly always enough; the call says so when it is not
        while True:
            tokens = np.empty(room, np.int32)
            buffer = tokens.ctypes.data_as(llama_cpp.llama_token_p)
            count = llama_cpp.llama_tokenize(
                self.pointer, data, len(data), buffer, room, add_special, parse_special
            )
            if count >= 0:
                found: list[int] = tokens[:count].tolist()
                return found
            room = -count

    def tokenize_inner(self, text: str, *, parse_special: bool = True) -> list[int]:
        spare = "\n" if self._spare_newline else ""
        return self.tokenize(spare + text, parse_special=parse_special)[self._spare_newline :]

    def piece(self, token: int) -> bytes:
        piece = self._pieces.get(token)
        if piece is None:
            self.check((token,))
            size = -llama_cpp.llama_token_to_piece(self.pointer, token, b"", 0, 0, True)
            buffer = ctypes.create_string_buffer(size)
            llama_cpp.llama_token_to_piece(self.pointer, token, buffer, size, 0, True)
            piece = self._pieces[token] = buffer.raw
        return piece

    def pieces(self) -> list[bytes]:
        """Of every token, several times faster than one by one."""
        buffer = ctypes.create_string_buffer(256)
        spell, view = llama_cpp.llama_token_to_piece, memoryview(buffer)
        sizes = (spell(self.pointer, token, buffer, 256, 0, True) for token in range(self.size))
        return [bytes(view[:n]) if n >= 0 else self.piece(token) for token, n in enumerate(sizes)]

    def detokenize(self, tokens: Iterable[int]) -> str:
        """The pieces joined, as llama-server does: llama_detokenize would tidy their spaces."""
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    @functools.cached_property
    def _spare_newline(self) -> int:
        """SentencePiece starts every text with a space, which can land on these tokens."""
        spaced = self.piece(self.tokenize("x")[0]).startswith(b" ")
        return len(self.tokenize("\n")) if spaced else 0

    def _named(self, lookup: Callable[[llama_cpp.llama_vocab_p], int]) -> int | None:
        token = lookup(self.pointer)
        return token if 0 <= token < self.size else None


def _metadata(model: llama_cpp.llama_model_p) -> dict[str, str]:
    """Every value in the file's header that is not an array."""

    def read(call: Callable[..., int], index: int) -> str:
        size = call(model, index, None, 0) + 1
        buffer = ctypes.create_string_buffer(size)
        call(model, index, buffer, size)
        return buffer.value.decode(errors="replace")

    keys = llama_cpp.llama_model_meta_key_by_index
    values = llama_cpp.llama_model_meta_val_str_by_index
    return {read(keys, i): read(values, i) for i in range(llama_cpp.llama_model_meta_count(model))}
