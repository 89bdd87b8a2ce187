"""POST /completion."""

from collections.abc import Sequence
from functools import reduce
from typing import Annotated, Any

from msgspec import Meta

from slotwise.core.errors import RequestError
from slotwise.core.events import Event, Finished, Progress, Started, Text, Token
from slotwise.core.messages import Json, Prompt
from slotwise.core.sampling import Lines
from slotwise.protocols import limits, reports
from slotwise.protocols.exchange import RawPrompt, RawRequest, Serving, frame
from slotwise.protocols.knobs import Alternatives, Count, Knobs, Limit, Phrase
from slotwise.protocols.openai.errors import word
from slotwise.protocols.prompts import PromptField, raw_prompts
from slotwise.protocols.turn import Turn

_STOP_TYPES = {"end": "eos", "stop": "word", "length": "limit"}
_MISSING = object()


class NativeKnobs(Knobs, kw_only=True):
    n_probs: Alternatives | None = None
    return_tokens: bool | None = None
    timings_per_token: bool | None = None
    n_indent: Count | None = None
    t_max_predict_ms: Limit | None = None
    response_fields: Annotated[list[Phrase], Meta(max_length=limits.RESPONSE_FIELDS)] | None = None
    lora: list[Any] | None = None

    def lines(self) -> Lines | None:
        seconds = max(self.t_max_predict_ms or 0, 0) / 1000
        return Lines(self.n_indent or 0, seconds or None) if self.n_indent or seconds else None


class NativeBody(NativeKnobs, kw_only=True):
    prompt: PromptField


class _Reply:
    """One of a request's replies, while it streams."""

    def __init__(self, started: Started) -> None:
        self.started = started
        self.stopwatch = reports.Stopwatch(started)
        self.predicted = 0
        self.unsent: list[Token] = []  # tokens ride with the text that they yield
        self.has_new_line = False


def completion(body: NativeBody, serving: Serving) -> "Completion":
    return Completion(body, serving, raw_prompts(body.prompt))


class Completion:
    def __init__(self, body: NativeKnobs, serving: Serving, prompts: tuple[RawPrompt, ...]) -> None:
        if body.lora:
            raise RequestError("lora: this server loads no adapters", param="lora")
        self.generation = body.generation(
            RawRequest(prompts, lines=body.lines()),
            serving,
            logprobs=body.n_probs or None,
            return_tokens=bool(body.return_tokens or body.stream),
        )
        self._body = body
        self._serving = serving
        self._running: dict[int, _Reply] = {}

    def begin(self, prompts: Sequence[Prompt]) -> bytes:
        self._prompts = prompts
        return b""

    def frames(self, index: int, event: Event) -> bytes:
        if isinstance(event, Started):
            self._running[index] = _Reply(event)
            return b""
        reply = self._running[index]
        match event:
            case Token():
                reply.unsent.append(event)
                reply.predicted += 1
                reply.stopwatch.count_token()
            case Text():
                reply.has_new_line |= "\n" in event.text
                return self._chunk(index, event.text)
            case Progress():
                return self._chunk(index, "", prompt_progress=reports.prompt_progress(event))
            case Finished():
                last = self._chunk(index, "") if reply.unsent else b""
                del self._running[index]
                final = self._final(index, reply.started, event, reply.has_new_line)
                return last + frame(self._selected(final))
        return b""

    def keep_alive(self) -> bytes:
        index = next(iter(self._running), 0)
        return frame({"index": index, "content": "", "tokens": [], "stop": False})

    def end(self) -> bytes:
        return b""

    def fail(self, error: RequestError) -> bytes:
        return frame(word(error))

    def whole(self, turns: Sequence[Turn]) -> Json | list[Json]:
        results = [self._result(index, turn) for index, turn in enumerate(turns)]
        return results[0] if len(results) == 1 else results

    def _result(self, index: int, turn: Turn) -> Json:
        assert turn.started is not None
        result = self._final(index, turn.started, turn.finished, "\n" in turn.text)
        result["content"] = turn.text
        if self._body.return_tokens:
            result["tokens"] = [token.id for token in turn.tokens]
        return self._selected(result | self._probabilities(turn.tokens))

    def _chunk(self, index: int, text: str, **extra: Json) -> bytes:
        reply = self._running[index]
        tokens, reply.unsent = reply.unsent, []
        if self._body.timings_per_token:
            extra["timings"] = reports.timings(reply.stopwatch.usage())
        chunk = {
            "index": index,
            "content": text,
            "tokens": [token.id for token in tokens],
            "stop": False,
            "id_slot": reply.started.slot,
            "tokens_predicted": reply.predicted,
            "tokens_evaluated": reply.started.prompt_tokens,
        }
        return frame(chunk | extra | self._probabilities(tokens))

    def _probabilities(self, tokens: Sequence[Token]) -> Json:
        if not (tokens and self._body.n_probs):
            return {}
        vocabulary, after = self._serving.vocabulary, self.generation.options.post_sampling_probs
        entries = [reports.probabilities(token, vocabulary, after) for token in tokens]
        return {"completion_probabilities": entries}

    def _final(self, index: int, started: Started, finished: Finished, new_line: bool) -> Json:
        generation, usage = self.generation, finished.usage
        sampling = generation.sampling.nth(index % generation.n)
        settings = reports.generation_settings(sampling, generation.options) | {
            "stop": generation.request.stop,
            "grammar": generation.request.constraint.gbnf or "",
            "stream": generation.stream,
            "timings_per_token": bool(self._body.timings_per_token),
        }
        return {
            "index": index,
            "content": "",
            "tokens": [],
            "id_slot": started.slot,
            "stop": True,
            "model": self._serving.model,
            "tokens_predicted": usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "generation_settings": settings,
            "prompt": self._serving.vocabulary.detokenize(self._prompts[index].tokens),
            "has_new_line": new_line,
            "truncated": finished.context_full,
            "stop_type": _STOP_TYPES[finished.reason],
            "stopping_word": finished.stop or "",
            # What llama-server sends, whatever its README says: all that is in the cache now.
            "tokens_cached": usage.prompt_tokens + max(usage.completion_tokens - 1, 0),
            "timings": reports.timings(usage),
        }

    def _selected(self, result: Json) -> Json:
        """`response_fields` are paths, such as `timings/prompt_ms`. Wrong ones are left out."""
        if not self._body.response_fields:
            return result
        found = {p: reduce(_step, p.split("/"), result) for p in self._body.response_fields}
        return {path: value for path, value in found.items() if value is not _MISSING}


def _step(value: Any, key: str) -> Any:
    return value.get(key, _MISSING) if isinstance(value, dict) else _MISSING
