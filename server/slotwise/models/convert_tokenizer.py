"""A checkpoint's tokenizer.json, as the keys of a GGUF."""

import json
import re
from pathlib import Path

import gguf
from gguf import TokenType

from slotwise.core.messages import Json

LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp has its pre-tokenizers built in, and a GGUF only names one.
PRE_TOKENIZERS = {
    ("words",): "gpt-2",
    ("each digit", "words"): "smollm",
    (LLAMA_3, "bytes"): "llama-bpe",
    (LLAMA_3.replace("{1,3}", ""), "bytes"): "qwen2",
}


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    """Describe tokenizer.json in GGUF's terms. One that llama.cpp would not match is refused."""
    if not (folder / "tokenizer.json").exists():
        raise ValueError("it has no tokenizer.json")
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    model = tokenizer["model"]
    if model["type"] != "BPE":
        raise ValueError(f"its tokenizer is {model['type']}, not BPE")
    tokens, types = _tokens(tokenizer, size)
    if sentencepiece := model.get("byte_fallback", False):
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(_scores(tokens, model["merges"]))
        writer.add_add_space_prefix(_prefixes_space(tokenizer))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_name(tokenizer["pre_tokenizer"]))
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    gguf.SpecialVocab(folder, load_merges=not sentencepiece, n_vocab=size).add_to_gguf(writer)


def _tokens(tokenizer: Json, size: int) -> tuple[list[str], list[TokenType]]:
    model = tokenizer["model"]
    known = {}
    for text, token in model["vocab"].items():
        is_byte = model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", text)
        known[token] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        known[added["id"]] = added["content"], kind
    rows = [known.get(token, (f"[PAD{token}]", TokenType.UNUSED)) for token in range(size)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _scores(tokens: list[str], merges: list[str | list[str]]) -> list[float]:
    """SentencePiece joins the pair with the best score, so earlier merges score higher."""
    ranks: dict[str, int] = {}
    for merge in merges:
        ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), len(ranks))
    return [-float(ranks.get(token, len(ranks))) for token in tokens]


def _steps(stage: Json | None) -> list[Json]:
    if stage is None:
        return []
    return stage.get("pretokenizers") or stage.get("normalizers") or [stage]


def _prefixes_space(tokenizer: Json) -> bool:
    steps = _steps(tokenizer["normalizer"]) + _steps(tokenizer["pre_tokenizer"])
    return any(
        "prepend" in step or step.get("prepend_scheme", "never") != "never" for step in steps
    )


def _pre_tokenizer_name(pre_tokenizer: Json | None) -> str:
    if name := PRE_TOKENIZERS.get(tuple(map(_describe, _steps(pre_tokenizer)))):
        return name
    raise ValueError("its tokenizer splits text in an unknown way")


def _describe(step: Json) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "each digit"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}}:
            return pattern
    return "unknown"
