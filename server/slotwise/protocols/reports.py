"""llama-server's additions to a reply: timings, progress, probabilities and its own result."""

import math
import time
from collections.abc import Sequence
from typing import Any

from msgspec import structs

from slotwise.core.errors import RequestError
from slotwise.core.events import Event, Progress, Started, Token, Usage
from slotwise.core.messages import ChatRequest, Json, Prompt
from slotwise.core.sampling import Options, Sampling
from slotwise.core.vocabulary import Vocabulary
from slotwise.protocols.errors import openai_error
from slotwise.protocols.fields import RANDOM_SEED, GenerationFields, TopLogprobs
from slotwise.protocols.turn import AnyToken, Turn
from slotwise.protocols.writer import RawRequest, ServingConfig, frame

_IMPOSSIBLE = -9999.0  # JSON has no infinity; this is what OpenAI sends
_STOP_TYPES = {"end": "eos", "tool_calls": "eos", "stop": "word", "length": "limit"}


class ReportFields(GenerationFields, kw_only=True):
    n_probs: TopLogprobs | None = None
    post_sampling_probs: bool | None = None
    return_progress: bool | None = None
    return_tokens: bool | None = None
    timings_per_token: bool | None = None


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


class StreamedTurn(Turn):
    """Hands its tokens over as they are sent, and times itself."""

    def __init__(self) -> None:
        super().__init__()
        self.predicted = 0
        self._start = self._first_token = time.monotonic()

    def add(self, event: Event) -> None:
        super().add(event)
        if isinstance(event, Token):
            self.predicted += 1
            if self.predicted == 1:
                self._first_token = time.monotonic()

    def take_tokens(self) -> list[AnyToken]:
        """Tokens are sent in the next chunk, with the text that they yield."""
        tokens, self.tokens = self.tokens, []
        return tokens

    def timings(self) -> Json:
        usage = Usage(
            self.started.prompt_tokens,
            self.started.cached_tokens,
            completion_tokens=self.predicted,
            reasoning_tokens=0,
            prompt_seconds=self._first_token - self._start,
            completion_seconds=time.monotonic() - self._first_token if self.predicted else 0.0,
        )
        return timings(usage)


class ReportingWriter:
    """The base of the writers whose bodies have `ReportFields`."""

    def __init__(
        self,
        body: ReportFields,
        serving: ServingConfig,
        request: ChatRequest | RawRequest,
        **options: Any,
    ) -> None:
        options["post_sampling_probs"] = body.post_sampling_probs
        options["return_progress"] = body.return_progress and body.stream
        self.generation = body.generation(request, serving, **options)
        self._body, self._serving = body, serving
        self._running: dict[int, StreamedTurn] = {}

    def begin(self, prompts: Sequence[Prompt]) -> bytes:
        self._prompts = prompts
        return b""

    def fail(self, error: RequestError) -> bytes:
        return frame(openai_error(error))

    def _track(self, index: int, event: Event) -> StreamedTurn:
        if isinstance(event, Started):
            self._running[index] = StreamedTurn()
        self._running[index].add(event)
        return self._running[index]

    def _probabilities(self, tokens: Sequence[AnyToken]) -> list[Json]:
        vocabulary, after = self._serving.vocabulary, self.generation.options.post_sampling_probs
        return [probabilities(token, vocabulary, after) for token in tokens]

    def _whole_result(self, index: int, turn: Turn) -> Json:
        tokens = generated_ids(turn.tokens) if self._body.return_tokens else []
        return self._result(index, turn) | {"content": turn.text, "tokens": tokens}

    def _result(self, index: int, turn: Turn) -> Json:
        """The last event of /completion. OpenAI's routes carry it as `__verbose`."""
        generation, finished, usage = self.generation, turn.finished, turn.finished.usage
        sampling = generation.sampling.nth(index % generation.n)
        settings = generation_settings(sampling, generation.options) | {
            "stop": generation.request.stop,
            "grammar": generation.request.constraint.gbnf or "",
            "stream": generation.stream,
            "timings_per_token": bool(self._body.timings_per_token),
        }
        return {
            "index": index,
            "content": "",
            "tokens": [],
            "id_slot": turn.started.slot,
            "stop": True,
            "model": self._serving.model,
            "tokens_predicted": usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "generation_settings": settings,
            "prompt": self._serving.vocabulary.detokenize(self._prompts[index].text_tokens),
            "has_new_line": "\n" in turn.text,
            "truncated": finished.context_full,
            "stop_type": _STOP_TYPES[finished.reason],
            "stopping_word": finished.stop or "",
            # What llama-server sends, whatever its README says: all that is in the cache now.
            "tokens_cached": usage.prompt_tokens + max(usage.completion_tokens - 1, 0),
            "timings": timings(usage),
        }


def generated_ids(tokens: Sequence[AnyToken]) -> list[int]:
    return [token.id for token in tokens if isinstance(token, Token)]


def prompt_progress(event: Progress) -> Json:
    return {
        "total": event.total,
        "cache": event.cached,
        "processed": event.processed,
        "time_ms": round(event.seconds * 1000),
    }


def probabilities(token: AnyToken, vocabulary: Vocabulary, post_sampling: bool = False) -> Json:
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
