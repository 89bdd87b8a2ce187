"""POST /v1/completions."""

from codecs import getincrementaldecoder
from collections.abc import Sequence

from slotwise.core.errors import FieldError, RequestError
from slotwise.core.events import Event, Text, Token
from slotwise.core.messages import Json, Prompt
from slotwise.protocols import limits, reports
from slotwise.protocols.body import unsupported
from slotwise.protocols.fields import TopLogprobs, first_given
from slotwise.protocols.native import InfillBody
from slotwise.protocols.openai.choices import ChoicesBody, ChoicesWriter
from slotwise.protocols.prompts import PromptField, raw_prompts
from slotwise.protocols.turn import AnyToken, Turn
from slotwise.protocols.writer import RawPrompt, RawRequest, ServingConfig


class CompletionBody(ChoicesBody, kw_only=True):
    prompt: PromptField
    logprobs: TopLogprobs | bool | None = None
    echo: bool | None = None
    suffix: str | None = None
    best_of: int | None = None

    def alternatives(self) -> int | None:
        """How many alternatives to report with each token; None for no log-probabilities."""
        asked = first_given(self.n_probs or None, None if self.logprobs is False else self.logprobs)
        return None if asked is None else int(asked)

    def prompts(self, serving: ServingConfig) -> tuple[RawPrompt, ...]:
        prompts = raw_prompts(self.prompt, images=not (self.echo or self.suffix))
        fim = serving.vocabulary.fim
        if not self.suffix:
            return prompts
        if None in (fim.prefix, fim.suffix, fim.middle):
            raise unsupported("suffix", "this model has no fill-in-the-middle tokens")
        if self.echo:
            raise RequestError("echo and suffix cannot be used together", param="echo")
        gaps = [InfillBody(input_prefix=list(each), input_suffix=self.suffix) for each in prompts]
        return tuple(prompt for gap in gaps for prompt in gap.prompts(serving))


class _Offsets:
    """Where each token starts in a choice's text. A character may take several tokens."""

    def __init__(self, start: int) -> None:
        self._characters = start
        self._decoder = getincrementaldecoder("utf-8")("replace")

    def advance(self, piece: bytes) -> int:
        offset = max(self._characters, 0)
        self._characters += len(self._decoder.decode(piece))
        return offset


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, serving: ServingConfig) -> None:
        if (body.best_of or 1) > (body.n or 1):
            raise unsupported("best_of", "ask for n choices")
        self._request, logprobs = RawRequest(body.prompts(serving)), body.alternatives()
        super().__init__(body, serving, self._request, logprobs, logprobs if body.echo else None)
        self._echo = bool(body.echo)
        self._offsets: dict[int, _Offsets] = {}

    def begin(self, prompts: Sequence[Prompt]) -> bytes:
        if (alternatives := self.generation.options.prompt_logprobs) is not None:
            values = sum(len(prompt.tokens) for prompt in prompts) * (1 + alternatives)
            if values > limits.HELD_LOGPROBS:
                reason = f"the prompts have over {limits.HELD_LOGPROBS} log-probabilities"
                raise FieldError("echo", reason)
        return super().begin(prompts)

    def _opening(self, index: int) -> Json | None:
        return {"text": self._echoed(index), "logprobs": None} if self._echo else None

    def _delta(self, index: int, event: Event | None) -> Json | None:
        if event is None or isinstance(event, Text):
            return {"text": event.text if event else "", "logprobs": None}
        return None

    def _complete(self, index: int, turn: Turn) -> Json:
        return {"text": (self._echoed(index) if self._echo else "") + turn.text, "logprobs": None}

    def _echoed(self, index: int) -> str:
        return self._text_of(self._request.prompts[index // self.generation.n])

    def _text_of(self, pieces: RawPrompt) -> str:
        bytes_of = self._serving.vocabulary.piece
        encoded = (each.encode() if isinstance(each, str) else bytes_of(each) for each in pieces)
        return b"".join(encoded).decode(errors="replace")

    def _logprobs(self, index: int, tokens: Sequence[AnyToken]) -> Json | None:
        """OpenAI's four lists, beside llama-server's `content` for the generated tokens."""
        vocabulary = self._serving.vocabulary
        entries = [reports.probabilities(token, vocabulary) for token in tokens]
        ids = [token.id for token in tokens]
        logprobs = [entry["logprob"] for entry in entries]
        tops: list[Json | None] = [_by_text(entry["top_logprobs"]) for entry in entries]
        if index not in self._offsets:
            start = 0
            if self._echo:
                prompt = self._prompts[index].tokens
                # Nothing comes before the first token, so it has no probability.
                ids, logprobs, tops = [prompt[0], *ids], [None, *logprobs], [None, *tops]
                # A BOS or a space that the tokenizer added lies before the start of the text.
                start = len(self._echoed(index)) - len(self._text_of(prompt))
            self._offsets[index] = _Offsets(start)
        if not ids:
            return None
        pieces = [vocabulary.piece(id) for id in ids]
        generated = [token for token in tokens if isinstance(token, Token)]
        return {
            "content": self._probabilities(generated),
            "tokens": [piece.decode(errors="replace") for piece in pieces],
            "token_logprobs": logprobs,
            "top_logprobs": tops,
            "text_offset": [self._offsets[index].advance(piece) for piece in pieces],
        }


def _by_text(alternatives: list[Json]) -> Json:
    """Parts of characters all read alike. Of those, the likeliest stands."""
    found: Json = {}
    for alternative in alternatives:
        found.setdefault(alternative["token"], alternative["logprob"])
    return found
