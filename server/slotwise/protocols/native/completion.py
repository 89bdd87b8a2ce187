"""POST /completion."""

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Annotated

from msgspec import Meta

from slotwise.core.errors import RequestError
from slotwise.core.events import Event, Finished, Progress, PromptToken, Started, Text, Token
from slotwise.core.messages import Json, Prompt
from slotwise.core.sampling import Lines
from slotwise.protocols import limits, reports
from slotwise.protocols.exchange import RawPrompt, RawRequest, Serving, frame
from slotwise.protocols.knobs import Count, Limit, Phrase
from slotwise.protocols.openai.errors import word
from slotwise.protocols.prompts import PromptField, raw_prompts
from slotwise.protocols.turn import Turn


class NativeKnobs(reports.ReportFields, kw_only=True):
    n_indent: Count | None = None
    t_max_predict_ms: Limit | None = None
    response_fields: Annotated[list[Phrase], Meta(max_length=limits.RESPONSE_FIELDS)] | None = None

    def lines(self) -> Lines | None:
        seconds = max(self.t_max_predict_ms or 0, 0) / 1000
        return Lines(self.n_indent or 0, seconds or None) if self.n_indent or seconds else None


class NativeBody(NativeKnobs, kw_only=True):
    prompt: PromptField


def completion(body: NativeBody, serving: Serving) -> "Completion":
    return Completion(body, serving, raw_prompts(body.prompt))


class Completion:
    def __init__(self, body: NativeKnobs, serving: Serving, prompts: tuple[RawPrompt, ...]) -> None:
        self.generation = body.generation(
            RawRequest(prompts, lines=body.lines()),
            serving,
            logprobs=body.n_probs or None,
            return_tokens=bool(body.return_tokens or body.stream),
        )
        self._body = body
        self._serving = serving
        self._running: dict[int, reports.RunningReply] = {}

    def begin(self, prompts: Sequence[Prompt]) -> bytes:
        self._results = reports.NativeResults(self._body, self._serving, self.generation, prompts)
        return b""

    def frames(self, index: int, event: Event) -> bytes:
        if isinstance(event, Started):
            self._running[index] = reports.RunningReply(event)
        reply = self._running[index]
        reply.add(event)
        match event:
            case Text():
                return frame(self._chunk(index, event.text))
            case Progress():
                progress = reports.prompt_progress(event)
                return frame(self._chunk(index, "") | {"prompt_progress": progress})
            case Finished():
                last = self._chunk(index, "")
                del self._running[index]
                result = self._results.last_event(index, reply.started, event, reply.has_new_line)
                return (frame(last) if last["tokens"] else b"") + frame(self._selected(result))
        return b""

    def keep_alive(self) -> bytes:
        index = next(iter(self._running), 0)
        return frame({"index": index, "content": "", "tokens": [], "stop": False})

    def end(self) -> bytes:
        return b""

    def fail(self, error: RequestError) -> bytes:
        return frame(word(error))

    def whole(self, turns: Sequence[Turn]) -> Json | list[Json]:
        results = [
            self._selected(self._results.whole(index, turn) | self._probabilities(turn.tokens))
            for index, turn in enumerate(turns)
        ]
        return results[0] if len(results) == 1 else results

    def _chunk(self, index: int, text: str) -> Json:
        reply = self._running[index]
        tokens = reply.take_tokens()
        chunk: Json = {
            "index": index,
            "content": text,
            "tokens": reports.ids(tokens),
            "stop": False,
            "id_slot": reply.started.slot,
            "tokens_predicted": reply.predicted,
            "tokens_evaluated": reply.started.prompt_tokens,
        }
        if self._body.timings_per_token:
            chunk["timings"] = reply.timings()
        return chunk | self._probabilities(tokens)

    def _probabilities(self, tokens: Sequence[Token | PromptToken]) -> Json:
        if not (tokens and self._body.n_probs):
            return {}
        vocabulary, after = self._serving.vocabulary, self.generation.options.post_sampling_probs
        entries = [reports.probabilities(token, vocabulary, after) for token in tokens]
        return {"completion_probabilities": entries}

    def _selected(self, result: Json) -> Json:
        """`response_fields` are paths, such as `timings/prompt_ms`. Wrong ones are left out."""
        if not self._body.response_fields:
            return result
        selected = {}
        for path in self._body.response_fields:
            with suppress(KeyError, TypeError):
                selected[path] = reduce(getitem, path.split("/"), result)
        return selected
