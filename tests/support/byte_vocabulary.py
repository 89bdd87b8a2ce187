"""Byte-level BPE vocabularies for the test models. Token i < 256 is byte i."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import gguf
from gguf import TokenType


def _byte_alphabet() -> list[str]:
    """The characters that byte-level BPE vocabularies use for the bytes 0 to 255."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


@dataclass
class ByteVocabulary:
    tokens: list[str] = field(default_factory=_byte_alphabet)
    types: list[TokenType] = field(default_factory=lambda: [TokenType.NORMAL] * 256)
    merges: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, tokens: Iterable[str], kind: TokenType) -> None:
        for token in tokens:
            self.tokens.append(token)
            self.types.append(kind)

    def add_word(self, word: bytes) -> None:
        """Add a token for every prefix of `word`, and the merges that build them."""
        left, *rest = (self.tokens[byte] for byte in word)
        for right in rest:
            if left + right not in self.tokens:
                self.merges.append(f"{left} {right}")
                self.add([left + right], TokenType.NORMAL)
            left += right

    def write(self, out: gguf.GGUFWriter, *, bos: str, eos: str) -> None:
        out.add_tokenizer_model("gpt2")
        out.add_tokenizer_pre("qwen35")
        out.add_token_list(self.tokens)
        out.add_token_types([int(kind) for kind in self.types])
        out.add_token_merges(self.merges)
        out.add_bos_token_id(self.tokens.index(bos))
        out.add_eos_token_id(self.tokens.index(eos))
        out.add_add_bos_token(False)
