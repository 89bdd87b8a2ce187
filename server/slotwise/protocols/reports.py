"""llama-server's additions to a reply, which several protocols carry."""

import math
import time
from collections.abc import Sequence

from msgspec import structs

from slotwise.core.events import Progress, Started, Token, Usage
from slotwise.core.messages import Json
from slotwise.core.sampling import Options, Sampling
from slotwise.core.vocabulary import Vocabulary
from slotwise.protocols.knobs import RANDOM_SEED

_IMPOSSIBLE = -9999.0  # JSON has no infinity; this is what OpenAI sends


def timings(usage: Usage) -> Json:
    computed, generated = usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens
    report = {
        "cache_n": usage.cached_tokens,
        **_speed("prompt", computed, computed, usage.prompt_seconds),
        # The first token comes out of the prompt's last pass, before this clock starts.
        **_speed("predicted", generated, max(generated - 1, 0), usage.completion_seconds),
    }
    if usage.draft_tokens:
        report |= {"draft_n": usage.draft_tokens, "draft_n_accepted": usage.draft_accepted}
    return report


def _speed(phase: str, tokens: int, timed: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": seconds * 1000,
        f"{phase}_per_token_ms": seconds * 1000 / timed if timed else 0.0,
        f"{phase}_per_second": timed / seconds if seconds else 0.0,
    }


def total(usages: Sequence[Usage], n: int = 1) -> Usage:
    """The usage of replies that ran side by side, `n` to a prompt. A prompt counts once."""
    groups = [usages[start : start + n] for start in range(0, len(usages), n)]
    return Usage(
        prompt_tokens=sum(group[0].prompt_tokens for group in groups),
        cached_tokens=sum(min(usage.cached_tokens for usage in group) for group in groups),
        completion_tokens=sum(usage.completion_tokens for usage in usages),
        reasoning_tokens=sum(usage.reasoning_tokens for usage in usages),
        prompt_seconds=max(usage.prompt_seconds for usage in usages),
        completion_seconds=max(usage.completion_seconds for usage in usages),
        draft_tokens=sum(usage.draft_tokens for usage in usages),
        draft_accepted=sum(usage.draft_accepted for usage in usages),
    )


class Stopwatch:
    """The usage of a reply that is still running, for `timings_per_token`."""

    def __init__(self, started: Started) -> None:
        self._started = started
        self._start = self._first_token = time.monotonic()
        self._tokens = 0

    def count_token(self) -> None:
        if not self._tokens:
            self._first_token = time.monotonic()
        self._tokens += 1

    def usage(self) -> Usage:
        return Usage(
            self._started.prompt_tokens,
            self._started.cached_tokens,
            completion_tokens=self._tokens,
            reasoning_tokens=0,
            prompt_seconds=self._first_token - self._start,
            completion_seconds=time.monotonic() - self._first_token if self._tokens else 0.0,
        )


def prompt_progress(event: Progress) -> Json:
    return {
        "total": event.total,
        "cache": event.cached,
        "processed": event.processed,
        "time_ms": round(event.seconds * 1000),
    }


def probabilities(token: Token, vocabulary: Vocabulary, post_sampling: bool = False) -> Json:
    """A token with its alternatives. `bytes` is exact where `token` is half a character."""
    name = "prob" if post_sampling else "logprob"

    def entry(id: int, logprob: float) -> Json:
        piece = vocabulary.piece(id)
        value = math.exp(logprob) if post_sampling else max(logprob, _IMPOSSIBLE)
        return {"id": id, "token": piece.decode(errors="replace"), "bytes": [*piece], name: value}

    top = [entry(*alternative) for alternative in token.top]
    return entry(token.id, token.logprob or 0.0) | {f"top_{name}s": top}


def generation_settings(sampling: Sampling, options: Options) -> Json:
    """The values in force, under the names of their request fields."""
    max_tokens = -1 if options.max_tokens is None else options.max_tokens
    return structs.asdict(sampling) | {
        "seed": RANDOM_SEED if sampling.seed is None else sampling.seed,
        "logit_bias": [{"token": token, "bias": bias} for token, bias in sampling.logit_bias],
        "max_tokens": max_tokens,
        "n_predict": max_tokens,
        "n_probs": options.logprobs or 0,
        "post_sampling_probs": options.post_sampling_probs,
    }
