"""POST /v1/completions."""

from collections import Counter
from collections.abc import Sequence

from slotwise.core.errors import RequestError
from slotwise.core.events import Event, Text, Token
from slotwise.core.messages import Json, Prompt
from slotwise.protocols import reports
from slotwise.protocols.exchange import RawRequest, Serving
from slotwise.protocols.knobs import Alternatives, first
from slotwise.protocols.openai.choices import Choices, ChoicesBody
from slotwise.protocols.prompts import PromptField, raw_prompts
from slotwise.protocols.turn import Turn


class CompletionBody(ChoicesBody, kw_only=True):
    prompt: PromptField
    logprobs: Alternatives | bool | None = None
    n_probs: Alternatives | None = None
    echo: bool | None = None
    suffix: str | None = None
    best_of: int | None = None


class TextCompletion(Choices):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, serving: Serving) -> None:
        asked = first(body.n_probs or None, None if body.logprobs is False else body.logprobs)
        logprobs = None if asked is None else int(asked)
        for param, refused, reason in (
            ("suffix", body.suffix, "use /infill to fill in the middle"),
            ("best_of", (body.best_of or 1) > (body.n or 1), "ask for n choices"),
            ("echo", body.echo and logprobs is not None, "prompts have no logprobs"),
        ):
            if refused:
                raise RequestError(f"{param}: not supported here; {reason}", param=param)
        self._request = RawRequest(raw_prompts(body.prompt))
        super().__init__(body, serving, self._request, logprobs)
        self._echo = bool(body.echo)
        self._offsets = Counter[int]()

    def _opening(self, index: int, prompt: Prompt) -> Json | None:
        return {"text": self._echoed(index), "logprobs": None} if self._echo else None

    def _delta(self, event: Event | None) -> Json | None:
        if event is None or isinstance(event, Text):
            return {"text": event.text if event else "", "logprobs": None}
        return None

    def _complete(self, index: int, turn: Turn) -> Json:
        return {"text": (self._echoed(index) if self._echo else "") + turn.text, "logprobs": None}

    def _echoed(self, index: int) -> str:
        pieces = self._request.prompts[index // self.generation.n]
        spell = self._vocabulary.piece
        encoded = (piece.encode() if isinstance(piece, str) else spell(piece) for piece in pieces)
        return b"".join(encoded).decode(errors="replace")

    def _logprobs(self, index: int, tokens: Sequence[Token]) -> Json:
        """OpenAI's four lists, beside llama-server's `content`."""
        entries = [reports.probabilities(token, self._vocabulary) for token in tokens]
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(entry["token"])
        return super()._logprobs(index, tokens) | {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries
            ],
            "text_offset": offsets,
        }
