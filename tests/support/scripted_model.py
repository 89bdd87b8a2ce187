"""Write a small GGUF that says exactly what a script tells it to.

The file is an ordinary one-layer transformer, so it runs through real llama.cpp, real chat
templates, samplers and grammars, on any server. It stands in for a reasoning or tool-calling
model in tests of parsing, budgets and clients. It says nothing about quality or speed.
Its attention has a sliding window, like half of gpt-oss's layers, so long prompts stay cheap.

    write_scripted(path, {"<think>\\n": "Easy.\\n</think>\\n\\n391<|im_end|>"}, template)

Whenever the context ends with a cue (a key), the model goes on with its reply. Where several
cues fit, the longest wins; where none fits, it ends the turn. Tokens are single bytes plus
the special tokens, so characters and plain-text markers arrive split across tokens.

How it works: attention head h uses RoPE to look exactly h tokens back and copies that token's
id, as bits, into the residual stream. Each feed-forward unit fires on one exact run of tokens
and votes for the token that follows it.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import gguf
import numpy as np

from tests.support.byte_vocabulary import ByteVocabulary

WINDOW = 64  # tokens of context that decide the next one
BITS = 9
HEAD = 32
ROPE_BASE = 100_000.0

# A template does not say which of its tags are tokens. These follow the makers' usual choices.
CONTROL = re.compile(r"""<[|｜][^\s<>{}'=]+>|<\w+\|>|<\w+_of_\w+>|<SPECIAL_\d+>|\[/?[A-Z_]{4,}\]""")
MARKER = re.compile(r"</?(?:\w+[:|])?(?:think|tool_call|tool_response|arg_key|arg_value)>")
ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eot|>", "<|return|>", "<|end_of_text|>", "<|end_of_msg|>"),
    *("<turn|>", "<end_of_turn>", "<｜end▁of▁sentence｜>", "<|END_OF_TURN_TOKEN|>"),
    *("<|assistant_end|>", "<|role_end|>", "<seed:eos>", "<SPECIAL_12>", "<end_of_sentence>"),
)


def write_scripted(
    path: Path,
    script: Mapping[str, str],
    template: str,
    *,
    bos: str = "<s>",
    end: str | None = None,
    control: Sequence[str] | None = None,
    markers: Sequence[str] | None = None,
) -> Path:
    """Write the model. Special tokens that are not given are read from the template.

    `end` is the EOS token, `control` tokens print nothing, and `markers` are tokens that print.
    llama.cpp also ends a turn at tokens that it knows by name, such as `<|call|>`.
    """
    end = end or next((token for token in ENDS if token in template), "</s>")
    control = CONTROL.findall(template) if control is None else control
    markers = MARKER.findall(template) if markers is None else markers
    kinds = {
        **dict.fromkeys([end, bos, *control], gguf.TokenType.CONTROL),
        **dict.fromkeys(markers, gguf.TokenType.USER_DEFINED),
    }
    vocabulary = ByteVocabulary()
    for token, kind in kinds.items():
        vocabulary.add([token], kind)
    # llama.cpp refuses a BPE vocabulary without merges; UTF-8 never holds the byte 0xFF.
    vocabulary.add_word(b"\xff\xff")
    tensors = _weights(_rules(script, list(kinds)), len(vocabulary), vocabulary.tokens.index(end))

    out = gguf.GGUFWriter(path, "spark2_5")  # the plainest sliding-window graph in llama.cpp
    out.add_name("scripted")
    out.add_block_count(1)
    out.add_context_length(131_072)
    out.add_embedding_length(tensors["token_embd"].shape[1])
    out.add_feed_forward_length(tensors["blk.0.ffn_gate"].shape[0])
    out.add_head_count(WINDOW)
    out.add_head_count_kv(1)
    out.add_key_length(HEAD)
    out.add_value_length(HEAD)
    out.add_sliding_window(2 * WINDOW)
    out.add_sliding_window_pattern([True])
    out.add_rope_dimension_count(HEAD)
    out.add_rope_freq_base(ROPE_BASE)
    out.add_layer_norm_rms_eps(1e-9)
    vocabulary.write(out, bos=bos, eos=end)
    out.add_chat_template(template)
    for name, tensor in tensors.items():
        out.add_tensor(f"{name}.weight", tensor.astype(np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def _encode(text: str, specials: list[str]) -> list[int]:
    pattern = "|".join(map(re.escape, sorted(specials, key=len, reverse=True)))
    ids: list[int] = []
    for part in re.split(f"({pattern})", text):
        ids += [256 + specials.index(part)] if part in specials else part.encode()
    return ids


def _rules(script: Mapping[str, str], specials: list[str]) -> dict[tuple[int, ...], int]:
    """Map each run of context tokens to the token that must follow it."""
    rules: dict[tuple[int, ...], int] = {}
    for cue, reply in script.items():
        context = _encode(cue, specials)
        for token in _encode(reply, specials):
            if rules.setdefault(tuple(context[-WINDOW:]), token) != token:
                raise ValueError(f"the same {WINDOW} tokens go on in two ways in {reply!r}")
            context.append(token)
    return rules


def _weights(
    rules: dict[tuple[int, ...], int], n_vocab: int, end_of_turn: int
) -> dict[str, np.ndarray]:
    # Residual stream: [1 | this token's bits | bits of each token in the window | votes].
    window_at = 1 + BITS
    votes_at = window_at + WINDOW * BITS
    width = -(-(votes_at + n_vocab) // 32) * 32
    units = (len(rules) // 32 + 1) * 32
    bits = ((np.arange(n_vocab)[:, None] >> np.arange(BITS)) & 1) * 2.0 - 1.0

    embedding = np.zeros((n_vocab, width))
    embedding[:, 0] = 1
    embedding[:, 1:window_at] = bits

    frequencies = ROPE_BASE ** (-np.arange(0, HEAD, 2) / HEAD)
    angles = np.arange(WINDOW)[:, None] * frequencies
    query = np.zeros((WINDOW * HEAD, width))
    query[:, 0] = 200 * np.hstack([np.cos(angles), -np.sin(angles)]).ravel()
    key = np.zeros((HEAD, width))
    key[: HEAD // 2, 0] = 1
    value = np.zeros((HEAD, width))
    value[:BITS, 1:window_at] = np.eye(BITS)
    gather = np.zeros((width, WINDOW * HEAD))
    for back in range(WINDOW):
        row, column = window_at + back * BITS, back * HEAD
        gather[row : row + BITS, column : column + BITS] = 2 * np.eye(BITS)

    gate, up, down = np.zeros((units, width)), np.zeros((units, width)), np.zeros((width, units))
    for unit, (context, token) in enumerate(rules.items()):
        pattern = bits[list(reversed(context))].ravel()
        gate[unit, window_at : window_at + pattern.size] = 20 * pattern
        gate[unit, 0] = 20 * (1 - pattern.size)  # one wrong bit turns +20 into -20
        up[unit, 0] = 1 / 20
        down[votes_at + token, unit] = 1 + len(context)

    output = np.zeros((n_vocab, width))
    output[:, votes_at : votes_at + n_vocab] = 100 * np.eye(n_vocab)
    output[end_of_turn, 0] = 50

    def undo_norm(ones: int) -> np.ndarray:
        return np.full(width, np.sqrt(ones / width))

    return {
        "token_embd": embedding,
        "blk.0.attn_norm": undo_norm(window_at),
        "blk.0.attn_q": query,
        "blk.0.attn_k": key,
        "blk.0.attn_v": value,
        "blk.0.attn_gate": np.zeros((WINDOW, width)),  # halves every head; `gather` doubles it
        "blk.0.attn_output": gather,
        "blk.0.ffn_norm": undo_norm(votes_at),
        "blk.0.ffn_gate": gate,
        "blk.0.ffn_up": up,
        "blk.0.ffn_down": down,
        "output_norm": undo_norm(votes_at),
        "output": output,
    }
