"""llama-server's own routes: POST /completion and POST /infill."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial, reduce
from operator import getitem
from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from slotwise.core.errors import RequestError
from slotwise.core.events import Event, Finished, Progress, Text
from slotwise.core.messages import Json
from slotwise.core.sampling import Lines
from slotwise.core.vocabulary import Fim, Vocabulary
from slotwise.protocols import fields, limits, reports
from slotwise.protocols.prompts import PromptField, raw_prompts
from slotwise.protocols.turn import AnyToken, Turn
from slotwise.protocols.writer import RawPrompt, RawRequest, ServingConfig, frame

FieldPaths = Annotated[list[fields.ShortText], Meta(max_length=limits.RESPONSE_FIELDS)]

_REPLY_ROOM = 256  # tokens of the context that /infill's other files must leave free


class NativeFields(reports.ReportFields, kw_only=True):
    unsupported: ClassVar = reports.ReportFields.unsupported | {
        "grammar_lazy": "a grammar binds the reply from its start"
    }

    logprobs: fields.TopLogprobs | bool | None = None  # another name for n_probs
    n_indent: fields.NonNegative | None = None
    t_max_predict_ms: fields.CountOrNoLimit | None = None
    response_fields: FieldPaths | None = None

    def lines(self) -> Lines | None:
        seconds = max(self.t_max_predict_ms or 0, 0) / 1000
        return Lines(self.n_indent or 0, seconds or None) if self.n_indent or seconds else None


class NativeBody(NativeFields, kw_only=True):
    prompt: PromptField

    def prompts(self, serving: ServingConfig) -> tuple[RawPrompt, ...]:
        return raw_prompts(self.prompt, images=True)


class Snippet(Struct):
    text: str
    filename: str | None = None


class InfillBody(NativeFields, kw_only=True):
    input_prefix: str | list[int | str]
    input_suffix: str | list[int | str]
    input_extra: Annotated[list[Snippet], Meta(max_length=limits.MESSAGES)] | None = None
    prompt: str | None = None  # the start of the line being completed

    def prompts(self, serving: ServingConfig) -> tuple[RawPrompt, ...]:
        """A fill-in-the-middle prompt, token for token as llama-server builds it.

        The text around the cursor fills one batch at most, and other files what is left.
        Editors send whole files on every key, so what is farthest from the cursor is left out.
        """
        vocabulary, fim, n_ctx = serving.vocabulary, serving.vocabulary.fim, serving.n_ctx
        if fim.prefix is None or fim.suffix is None or fim.middle is None:
            message = "this model has no fill-in-the-middle tokens; /infill needs a code model"
            raise RequestError(message, status=501)
        quarter = min(serving.n_batch, n_ctx // 2) // 4
        take = partial(_excerpt, vocabulary)
        line = take(self.prompt or "", "prompt", n_ctx, parse_special=True)
        before = take(self.input_prefix, "input_prefix", 3 * quarter, from_end=True)
        after = take(self.input_suffix, "input_suffix", quarter - 2 - len(line))
        room = n_ctx - 4 * quarter - _REPLY_ROOM
        tokens = [
            *take(list(self._other_files(fim)), "input_extra", room, from_end=True),
            *([vocabulary.bos] if vocabulary.adds_bos and vocabulary.bos is not None else []),
            *(fim.prefix, *before, *line),
            *(fim.suffix, *after),
            fim.middle,
        ]
        return (tokens,)

    def _other_files(self, fim: Fim) -> Iterator[str | int]:
        if fim.repository is not None:
            yield from (fim.repository, "myproject\n")
        for snippet in self.input_extra or ():
            if fim.separator is None:
                yield "\n\n--- snippet ---\n\n"
            else:
                name = "tmp" if snippet.filename is None else snippet.filename
                yield from (fim.separator, f"{name}\n")
            yield snippet.text
        if fim.separator is not None:
            yield from (fim.separator, "filename\n")


def _excerpt(
    vocabulary: Vocabulary,
    pieces: str | RawPrompt,
    param: str,
    count: int,
    from_end: bool = False,
    parse_special: bool = False,
) -> list[int]:
    """The first or last `count` tokens of some text and token ids. The rest is not tokenized."""
    order = -1 if from_end else 1
    enough = min(2 * count * vocabulary.longest_piece, limits.TOKENIZE_BYTES)
    taken: list[int] = []
    for piece in [pieces] if isinstance(pieces, str) else pieces[::order]:
        if len(taken) >= count:
            break
        if isinstance(piece, int):
            taken.append(fields.check_token(piece, vocabulary, param))
        else:
            text = piece[-enough:] if from_end else piece[:enough]
            taken += vocabulary.tokenize(text, parse_special=parse_special)[::order]
    return taken[: max(count, 0)][::order]


class NativeWriter(reports.ReportingWriter):
    _body: NativeFields

    def __init__(self, body: NativeBody | InfillBody, serving: ServingConfig) -> None:
        request = RawRequest(body.prompts(serving), lines=body.lines())
        logprobs = body.n_probs or int(body.logprobs or 0) or None
        needs_tokens = bool(body.return_tokens or body.stream)
        super().__init__(body, serving, request, logprobs=logprobs, return_tokens=needs_tokens)

    def frames(self, index: int, event: Event) -> bytes:
        self._track(index, event)
        match event:
            case Text():
                return frame(self._chunk(index, event.text))
            case Progress():
                progress = reports.prompt_progress(event)
                return frame(self._chunk(index, "") | {"prompt_progress": progress})
            case Finished():
                last = self._chunk(index, "")
                result = self._result(index, self._running.pop(index))
                return (frame(last) if last["tokens"] else b"") + frame(self._selected(result))
        return b""

    def keep_alive(self) -> bytes:
        index = next(iter(self._running), 0)
        return frame({"index": index, "content": "", "tokens": [], "stop": False})

    def end(self) -> bytes:
        return b""

    def whole(self, turns: Sequence[Turn]) -> Json | list[Json]:
        results = [
            self._selected(self._whole_result(index, turn) | self._token_report(turn.tokens))
            for index, turn in enumerate(turns)
        ]
        return results[0] if len(results) == 1 else results

    def _chunk(self, index: int, text: str) -> Json:
        reply = self._running[index]
        tokens = reply.take_tokens()
        chunk: Json = {
            "index": index,
            "content": text,
            "tokens": reports.generated_ids(tokens),
            "stop": False,
            "id_slot": reply.started.slot,
            "tokens_predicted": reply.predicted,
            "tokens_evaluated": reply.started.prompt_tokens,
        }
        if self._body.timings_per_token:
            chunk["timings"] = reply.timings()
        return chunk | self._token_report(tokens)

    def _token_report(self, tokens: Sequence[AnyToken]) -> Json:
        if not (tokens and self.generation.options.logprobs):
            return {}
        return {"completion_probabilities": self._probabilities(tokens)}

    def _selected(self, result: Json) -> Json:
        """`response_fields` are paths, such as `timings/prompt_ms`. Wrong ones are left out."""
        if not self._body.response_fields:
            return result
        selected = {}
        for path in self._body.response_fields:
            with suppress(KeyError, TypeError):
                selected[path] = reduce(getitem, path.split("/"), result)
        return selected
