"""What embedding and reranking models read: a text, or a query with a document."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from slotwise.core.errors import ContextOverflow
from slotwise.core.vocabulary import Vocabulary

_FIELD = re.compile(r"\{(query|document)}")
_MARGIN = 16  # tokens near the end of a text that was cut, which the whole might not have


class Pair(NamedTuple):
    tokens: list[int]
    split: int = 0  # where the second segment starts, for a model without a template


def head(text: str, count: int, vocabulary: Vocabulary, special: bool = False) -> list[int]:
    """Its first tokens, without reading all of a huge text."""
    size = 8 * (count + _MARGIN)
    while True:
        tokens = vocabulary.tokenize(text[:size], parse_special=special)
        if size >= len(text) or len(tokens) > count + _MARGIN:
            return tokens[:count]
        size *= 4


def wrapping(vocabulary: Vocabulary) -> tuple[list[int], list[int]]:
    """The special tokens before a text, and those after it."""
    added, n_bos = vocabulary.tokenize("", add_special=True), int(vocabulary.adds_bos)
    return added[:n_bos], added[n_bos:]


class PairEncoder:
    """Neither text can spell a control token."""

    def __init__(self, vocabulary: Vocabulary, metadata: Mapping[str, str], query: str) -> None:
        self._vocabulary, self._query = vocabulary, query
        if template := metadata.get("tokenizer.chat_template.rerank"):
            names = sorted(vocabulary.specials, key=len, reverse=True)
            used = "|".join(re.escape(name) for name in names if name in template)
            self._parts = re.split(f"({used or '(?!)'})", template)  # the odd ones are special
            return
        self._parts = []
        opening, self._closing = wrapping(vocabulary)
        self._first = opening + vocabulary.tokenize(query, parse_special=False) + self._closing
        is_wordpiece = metadata.get("tokenizer.ggml.model") == "bert"  # which ends on its separator
        if metadata.get("tokenizer.ggml.add_sep_token") == "true" and not is_wordpiece:
            separator = metadata.get("tokenizer.ggml.seperator_token_id")
            self._first += [int(separator)] if separator else self._closing

    def encode(self, document: str) -> Pair:
        if self._parts:
            return self._fill(document)
        return self._join(self._vocabulary.tokenize(document, parse_special=False))

    def truncated(self, document: str, most: int, n_ctx: int) -> Pair:
        """With `most` tokens of the document, or as many as fit."""
        tokens = head(document, most, self._vocabulary)
        while True:
            pair = (
                self._fill(self._vocabulary.detokenize(tokens))
                if self._parts
                else self._join(tokens)
            )
            excess = len(pair.tokens) - n_ctx
            if excess <= 0:
                return pair
            if excess >= len(tokens):
                raise ContextOverflow(len(pair.tokens), n_ctx)
            del tokens[-excess:]

    def _join(self, document: list[int]) -> Pair:
        return Pair(self._first + document + self._closing, len(self._first))

    def _fill(self, document: str) -> Pair:
        """The fields are tokenized with the text around them, as the model saw them in training."""
        fields, tokens = {"query": self._query, "document": document}, []
        for index, part in enumerate(self._parts):
            text = _FIELD.sub(lambda field: fields[field[1]], part)
            tokens += self._vocabulary.tokenize(text, parse_special=index % 2 == 1)
        return Pair(tokens)
