"""From one row of logits to one token, with llama.cpp's results at a fraction of its cost.

Its samplers walk the whole vocabulary. Where only the top few tokens can win, numpy finds them
first. Random numbers are drawn for generated tokens alone, so drafts cannot change a seeded reply.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from slotwise.backend.context import Rows
from slotwise.backend.sampler import Chain
from slotwise.backend.vocabulary import Vocabulary
from slotwise.core.errors import RequestError
from slotwise.core.events import Token
from slotwise.core.sampling import Options, Sampling

_COLUMNS = 2048
_FAR_BEHIND = 7  # logits; such a token is a thousand times less likely
_LOWEST = float(np.finfo(np.float32).min)
_PENALTIES = ("penalties", "dry")
_KEEP_THE_BEST = {"top_n_sigma", "top_k", "top_p", "min_p", "temperature"}


class Sampler:
    def __init__(
        self,
        vocabulary: Vocabulary,
        sampling: Sampling,
        options: Options,
        prompt: Sequence[int],
        n_ctx: int,
    ) -> None:
        self._options = options
        self._count = 0
        self._ends = np.array(sorted(vocabulary.end_tokens), np.intp)
        self._min_tokens = math.inf if sampling.ignore_eos else options.min_tokens
        bias = dict(sampling.logit_bias) | dict.fromkeys(vocabulary.suppressed, -math.inf)
        self._biased = np.array(list(bias), np.intp)
        self._bias = np.array(list(bias.values()), np.float32)
        self._window = _window(sampling, n_ctx)
        self._has_history = self._window > 0 or sampling.is_adaptive
        self._contenders = _contenders(sampling, self._window)
        greedy = _is_greedy(sampling) and not options.post_sampling_probs
        self._chain = None if greedy else Chain(vocabulary, sampling, n_ctx)
        if self._chain and self._window:
            for token in prompt[-self._window :]:
                self._chain.accept(token)

    def adjust(self, logits: Rows) -> None:
        """Apply the request's biases, in place."""
        if len(self._biased):
            logits[self._biased] += self._bias
        if self._count < self._min_tokens:
            logits[self._ends] = -math.inf

    def choose(self, logits: Rows) -> int:
        if self._chain is None:
            token = int(logits.argmax())
            _check(logits[token])
            return token
        ids = best(logits, self._contenders)
        return self._chain.choose(ids, logits[ids])

    def accept(self, token: int) -> None:
        self._count += 1
        if self._chain and self._has_history:
            self._chain.accept(token)

    def report(self, token: int, raw: Rows, *, drawn: bool) -> Token:
        """A token's probability and its rivals', from the model's own logits or after sampling."""
        count = self._options.logprobs or 0
        if not self._options.post_sampling_probs:
            return Token(token, *score(token, raw, count))
        if self._chain is None or not drawn:
            return Token(token, 0.0, ((token, 0.0),)[:count])
        left, probabilities = self._chain.survivors()
        possible = probabilities > 0
        ids, logprobs = left[possible].astype(np.intp), np.log(probabilities[possible])
        return Token(token, float(logprobs[ids == token][0]), _top(ids, logprobs, count))


def score(token: int, logits: Rows, count: int) -> tuple[float, tuple[tuple[int, float], ...]]:
    """A token's log-probability, and the `count` likeliest tokens with theirs."""
    _check(top := logits.max())
    logprobs = logits - (top + np.log(np.exp(logits - top).sum()))
    ids = best(logprobs, count) if count else np.empty(0, np.intp)
    return max(float(logprobs[token]), _LOWEST), _top(ids, logprobs[ids], count)


def best(logits: Rows, count: int | None) -> NDArray[np.intp]:
    """Some ids that include those of the `count` highest logits, and no banned token."""
    if count is None or count > _COLUMNS or len(logits) <= _COLUMNS:
        _check(logits[logits.argmax()])
        return (logits >= _LOWEST).nonzero()[0]
    maxima = _column_maxima(logits)
    _check(maxima[maxima.argmax()])
    threshold = max(_LOWEST, np.partition(maxima, -count)[-count])
    columns = (maxima >= threshold).nonzero()[0]
    ids = (np.arange(0, len(logits), _COLUMNS)[:, None] + columns).ravel()
    ids = ids[: ids.searchsorted(len(logits))]
    return ids[logits.take(ids) >= threshold]


def best_tokens(logits: Rows, weighed: bool = True) -> list[tuple[int, float]]:
    """Of each row. Unless they are `weighed`, which takes most of the time, all count as sure."""
    if weighed:
        return [best_token(row) for row in logits]
    return [(token, 1.0) for token in logits.argmax(axis=1).tolist()]


def best_token(logits: Rows) -> tuple[int, float]:
    """The likeliest token and about its probability, which counts one rival in each column."""
    maxima = _column_maxima(logits) if len(logits) > _COLUMNS else logits
    column = int(maxima.argmax())
    top = maxima[column]
    total = np.exp(maxima[maxima > top - _FAR_BEHIND] - top).sum()
    return column + _COLUMNS * int(logits[column::_COLUMNS].argmax()), 1 / max(1.0, float(total))


def _column_maxima(logits: Rows) -> Rows:
    """Of the row laid out as a table, in one pass. Likely tokens are often neighbours, and so they
    fall into different columns.
    """
    rest = len(logits) % _COLUMNS
    whole = len(logits) - rest
    maxima: Rows = logits[:whole].reshape(-1, _COLUMNS).max(axis=0)
    np.maximum(maxima[:rest], logits[whole:], out=maxima[:rest])
    return maxima


def _check(highest: float) -> None:
    """llama.cpp would pick an arbitrary token and say nothing."""
    if highest == -math.inf:
        raise RequestError("no token is allowed: the grammar and the biases ban them all")
    if not math.isfinite(highest):
        message = "the model's logits are not finite; `slotwise doctor` can tell why"
        raise RequestError(message, status=500)


def _top(ids: NDArray[np.intp], logprobs: Rows, count: int) -> tuple[tuple[int, float], ...]:
    order = np.argsort(-logprobs, kind="stable")[:count]
    return tuple(zip(ids[order].tolist(), logprobs[order].tolist(), strict=True))


def _is_greedy(sampling: Sampling) -> bool:
    cold = sampling.temperature <= 0 and sampling.dynatemp_range <= 0 and not sampling.mirostat
    return cold and "temperature" in sampling.stages and set(sampling.stages) <= _KEEP_THE_BEST


def _window(sampling: Sampling, n_ctx: int) -> int:
    """How many past tokens the penalties look at."""
    spans = {"penalties": sampling.repeat_last_n, "dry": sampling.dry_penalty_last_n}
    used = [span for name, span in spans.items() if name in sampling.stages]
    return max((n_ctx if span < 0 else span for span in used), default=0)


def _contenders(sampling: Sampling, window: int) -> int | None:
    """How many of the highest logits can outlast top-k, or None if any can."""
    stages = sampling.stages
    if sampling.mirostat or "top_k" not in stages:
        return None
    boosts = sampling.presence_penalty, sampling.frequency_penalty, sampling.dry_multiplier
    if window and (sampling.repeat_penalty < 1 or min(boosts) < 0):
        return None
    if any(stage not in _PENALTIES for stage in stages[: stages.index("top_k")]):
        return None
    return sampling.top_k + window
