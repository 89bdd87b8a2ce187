"""A weightless Qwen3.6-35B-A3B, and recorded turns in its tokens."""

import json
from functools import cache
from pathlib import Path

import gguf
from gguf import GGUFValueType, TokenType
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata
from llama_cpp import Llama
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from benchmarks import inputs
from benchmarks.client import Json
from benchmarks.replay.recordings import Turn, calls
from tests.support.random_models import MARKERS, write_hybrid

VOCABULARY = 248_320
# These make 20 KiB of KV for each token, and 63 MiB of recurrent state.
ATTENTION = {"layers": 40, "heads": 16, "kv_heads": 2, "head_dim": 256, "ctx": 262_144}
DELTA_NET = {"state": 128, "k_heads": 16, "v_heads": 32}
END = "<|im_end|>"


@cache
def weightless() -> Path:
    """Qwen3.6-35B-A3B's layers, state and size of vocabulary, without weights"""
    version = inputs.digest(Path(__file__).read_text(encoding="utf-8"), inputs.qwen_template())
    return inputs.cached(f"weightless-{version}.gguf", _write)


def _write(path: Path) -> None:
    sizes = {**ATTENTION, **DELTA_NET, "embd": 32, "ff": 32, "vocab": VOCABULARY}
    plain = write_hybrid(
        path.with_stem("plain"),
        **sizes,
        dtype="f16",
        weightless=True,
        template=inputs.qwen_template(),
    )
    writer = gguf.GGUFWriter(path, "qwen35")
    copy_with_new_metadata(gguf.GGUFReader(plain), writer, _vocabulary(), [])


def _vocabulary() -> dict[str, MetadataDetails]:
    """The Qwen vocabulary of llama.cpp's tests, with the template's markers, padded to size."""
    fields = gguf.GGUFReader(inputs.llama_cpp_tree() / "models/ggml-vocab-qwen35.gguf").fields
    tokens, types, merges = (
        fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "merges")
    )
    kept = tokens.index(END) + 1
    padding = [f"[PAD{token}]" for token in range(kept + len(MARKERS), VOCABULARY)]
    tokens = [*tokens[:kept], *MARKERS, *padding]
    types = types[:kept] + [int(TokenType.USER_DEFINED)] * len(MARKERS)
    types += [int(TokenType.UNUSED)] * len(padding)
    lists = {"tokens": tokens, "token_type": types, "merges": merges}
    ids = {"bos": "<|endoftext|>", "padding": "<|endoftext|>", "eos": END}
    keys = {key: MetadataDetails(GGUFValueType.ARRAY, value) for key, value in lists.items()}
    for role, token in ids.items():
        keys[f"{role}_token_id"] = MetadataDetails(GGUFValueType.UINT32, tokens.index(token))
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@cache
def tokens(model: Path, turn: Turn) -> tuple[list[int], list[int]]:
    """A turn's prompt and reply. No server is asked, which would warm its caches."""
    vocabulary, template = _open(model)
    messages = [_for_template(message) for message in turn.messages]
    prompt = template(messages=messages, tools=turn.tools, enable_thinking=turn.thinking).prompt
    return (
        vocabulary.tokenize(prompt.encode(), add_bos=False, special=True),
        vocabulary.tokenize(spoken(turn).encode(), add_bos=False, special=True),
    )


@cache
def _open(model: Path) -> tuple[Llama, Jinja2ChatFormatter]:
    vocabulary = Llama(str(model), vocab_only=True, verbose=False)
    return vocabulary, Jinja2ChatFormatter(vocabulary.metadata["tokenizer.chat_template"], END, "")


def _for_template(message: Json) -> Json:
    parsed = [{"name": name, "arguments": arguments} for name, arguments in calls(message)]
    return message | {"tool_calls": parsed}


def spoken(turn: Turn) -> str:
    """The recorded answer, as Qwen3.5 writes it."""
    lines = []
    for name, arguments in calls(turn.answer):
        lines += ["<tool_call>", f"<function={name}>"]
        for parameter, value in (arguments or {}).items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            lines += [f"<parameter={parameter}>", text, "</parameter>"]
        lines += ["</function>", "</tool_call>"]
    parts = [turn.answer.get("content", "").strip(), "\n".join(lines)]
    thought = turn.answer.get("reasoning_content", "").strip() + "\n</think>\n\n"
    return (thought if turn.thinking else "") + "\n\n".join(filter(None, parts)) + END
