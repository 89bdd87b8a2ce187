"""Random weights, shaped so that a server's mistakes change the output.

- Residual channel 0 is a constant, which gives the bias-free projections a bias. With it the
  delta-net heads write weakly and forget slowly, so the recurrent state remembers far back.
- Attention is peaked and loud, so one wrong or missing cell changes the logits.
- The output head is the embedding table shifted along one long cycle: every token has a usual
  successor, which the context overrides about half of the time. The MTP block and a shallower
  model of the same seed mostly propose that successor, so drafts are both accepted and rejected.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

CONV_KERNEL = 4


@dataclass(frozen=True, kw_only=True)
class Design:
    """The sizes and character of a model."""

    layers: int = 2  # each further attention layer magnifies the rounding of the F16 cache
    embd: int = 128
    ff: int = 256  # per expert, where there are experts
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 64
    ctx: int = 32768
    seed: int = 0
    bigram: float = 3.5  # higher: more drafts are accepted, and the context matters less


@dataclass(frozen=True, kw_only=True)
class HybridDesign(Design):
    layers: int = 4
    attn_every: int = 4  # every n-th layer is attention, the others are delta nets
    state: int = 32  # size of a delta-net head
    k_heads: int = 2
    v_heads: int = 4
    experts: int = 0
    experts_used: int = 2
    mtp: bool = True


class Tensor(NamedTuple):
    """Values are made on demand, in file order, so that a weightless model costs nothing."""

    shape: tuple[int, ...]  # numpy's order: (out, in) for a matrix
    make: Callable[[], np.ndarray]


Tensors = dict[str, Tensor]


def filled(size: int, value: float = 1.0) -> Tensor:
    return Tensor((size,), lambda: np.full(size, value, np.float32))


class Weights:
    """The parts that the architectures are put together from."""

    def __init__(self, design: Design) -> None:
        self.design = design
        self.rng = np.random.default_rng(design.seed)
        self.bias = np.sqrt(design.embd) / 2  # the value of residual channel 0

    def normal(self, shape: tuple[int, ...], gain: float = 1.0) -> np.ndarray:
        scale = np.float32(gain / np.sqrt(shape[-1]))
        return self.rng.standard_normal(shape, dtype=np.float32) * scale

    def reader(self, *rows: int, gain: float = 1.0) -> Tensor:
        """A projection from the residual stream that ignores channel 0."""
        return self._without((*rows, self.design.embd), np.s_[..., 0], gain)

    def writer(self, columns: int, *, stack: Sequence[int] = (), gain: float = 1.0) -> Tensor:
        """A projection onto the residual stream that leaves channel 0 alone."""
        return self._without((*stack, self.design.embd, columns), np.s_[..., 0, :], gain)

    def _without(self, shape: tuple[int, ...], channel: tuple, gain: float) -> Tensor:
        def make() -> np.ndarray:
            values = self.normal(shape, gain)
            values[channel] = 0
            return values

        return Tensor(shape, make)

    def ends(self, n_vocab: int, emitted: Sequence[int]) -> Tensors:
        """The embedding table and the head. Tokens outside `emitted` always have logit 0."""
        width = self.design.embd
        shape = (n_vocab, width)

        @functools.cache
        def directions() -> np.ndarray:
            rows = self.reader(n_vocab).make()
            rows *= np.sqrt(width) / np.linalg.norm(rows, axis=1, keepdims=True)
            return rows

        def embedding() -> np.ndarray:
            rows = directions().copy()
            rows[:, 0] = self.bias
            return rows

        def head() -> np.ndarray:
            cycle = self.rng.permutation(emitted)
            own = directions()[cycle]
            noise = self.normal(own.shape, np.sqrt(width))
            mix = min(1.0, self.design.bigram * np.sqrt(self.design.layers / width))
            rows = np.zeros(shape, np.float32)
            rows[np.roll(cycle, -1)] = mix * own + np.sqrt(1 - mix**2) * noise
            rows[:, 0] = 0
            return rows * np.float32(3 / np.sqrt(width))

        return {
            "token_embd.weight": Tensor(shape, embedding),
            "output.weight": Tensor(shape, head),
            "output_norm.weight": filled(width),
        }

    def attention(self, *, gain: float, peak: float = 1.0, gated: bool = False) -> Tensors:
        inner = self.design.head_dim * self.design.heads
        shared = self.design.head_dim * self.design.kv_heads
        return {
            "attn_q.weight": self.reader(2 * inner if gated else inner, gain=peak),
            "attn_k.weight": self.reader(shared),
            "attn_v.weight": self.reader(shared),
            "attn_output.weight": self.writer(inner, gain=gain),
        }

    def feed_forward(self, suffix: str = "", stack: Sequence[int] = (), gain=0.7) -> Tensors:
        return {
            f"ffn_gate{suffix}.weight": self.reader(*stack, self.design.ff),
            f"ffn_up{suffix}.weight": self.reader(*stack, self.design.ff),
            f"ffn_down{suffix}.weight": self.writer(self.design.ff, stack=stack, gain=gain),
        }

    def dense_block(self, gain: float) -> Tensors:
        norms = {f"{name}_norm.weight": filled(self.design.embd) for name in ("attn", "ffn")}
        return norms | self.attention(gain=gain, peak=2.0) | self.feed_forward()


class HybridWeights(Weights):
    design: HybridDesign

    def block(self, index: int) -> Tensors:
        design = self.design
        names = ("attn_norm.weight", "post_attention_norm.weight")
        norms = dict.fromkeys(names, filled(design.embd))
        mlp = self.experts() if design.experts else self.feed_forward()
        if index == design.layers:
            return norms | self.gated_attention(gain=2.5) | mlp | self.mtp_input()
        if (index + 1) % design.attn_every == 0:
            return norms | self.gated_attention(gain=6.0) | mlp
        return norms | self.delta_net() | mlp

    def gated_attention(self, gain: float) -> Tensors:
        return self.attention(gain=gain, gated=True) | {
            "attn_q_norm.weight": filled(self.design.head_dim, 2.5),
            "attn_k_norm.weight": filled(self.design.head_dim),
        }

    def delta_net(self) -> Tensors:
        design, heads = self.design, self.design.v_heads
        values = design.state * heads
        conv = (2 * design.state * design.k_heads + values, CONV_KERNEL)

        def beta() -> np.ndarray:
            # The first head writes strongly (a short memory), the last weakly (a long one).
            rows = self.normal((heads, design.embd), 0.5)
            rows[:, 0] = np.linspace(-2, -7, heads) / self.bias * 1.5
            return rows

        return {
            "attn_qkv.weight": self.reader(conv[0]),
            "attn_gate.weight": self.reader(values),
            "ssm_conv1d.weight": Tensor(conv, lambda: self.normal(conv, 0.3)),
            "ssm_dt.bias": filled(heads, 0.0),
            "ssm_a": Tensor((heads,), lambda: -np.geomspace(1e-2, 1e-5, heads)),
            "ssm_beta.weight": Tensor((heads, design.embd), beta),
            "ssm_alpha.weight": self.reader(heads),
            "ssm_norm.weight": filled(design.state),
            "ssm_out.weight": self.writer(values, gain=2.0),
        }

    def experts(self) -> Tensors:
        count = self.design.experts
        return {
            "ffn_gate_inp.weight": self.reader(count, gain=2.0),
            **self.feed_forward("_exps", stack=[count], gain=1.0),
            "ffn_gate_inp_shexp.weight": self.reader(),
            **self.feed_forward("_shexp"),
        }

    def mtp_input(self) -> Tensors:
        width = self.design.embd

        def join() -> np.ndarray:  # of [the token's embedding, the target's hidden state]
            hidden = self.normal((width, width), 1.4)
            hidden[0, :] = hidden[:, 0] = 0
            return np.hstack([np.eye(width, dtype=np.float32), hidden])

        norms = ("enorm", "hnorm", "shared_head_norm")
        return {
            "nextn.eh_proj.weight": Tensor((width, 2 * width), join),
            **{f"nextn.{norm}.weight": filled(width) for norm in norms},
        }
