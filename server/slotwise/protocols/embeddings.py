"""POST /v1/embeddings, and llama-server's /embeddings, which takes the same body."""

import base64
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from slotwise.core.errors import FieldError
from slotwise.core.messages import Json
from slotwise.protocols import limits
from slotwise.protocols.adapters import AdaptedBody
from slotwise.protocols.body import missing
from slotwise.protocols.prompts import PromptField, raw_prompts
from slotwise.protocols.writer import RawPrompt

Vectors = NDArray[np.float32]  # one for an input, or without pooling one for each of its tokens

_INT16_RANGE = 32760  # llama-server's scale for embd_normalize=0


class EmbeddingsBody(AdaptedBody):
    input: PromptField | None = None
    content: PromptField | None = None  # llama-server's name for it
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    truncate: bool | None = None  # cut an input that is too long, instead of refusing it
    # -1: none; 0: the largest value fills an int16; otherwise the p of a p-norm.
    embd_normalize: Annotated[int, Meta(ge=-1, le=64)] | None = None

    def inputs(self) -> tuple[RawPrompt, ...]:
        given = self.content if self.input is None else self.input
        if given is None:
            raise missing("input")
        return raw_prompts(given, "input", limits.EMBEDDING_INPUTS)

    def openai_reply(self, results: Sequence[Vectors], model: str, tokens: int) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encoded(self._vector(rows))}
            for index, rows in enumerate(results)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": model, "data": data, "usage": usage}

    def native_reply(self, results: Sequence[Vectors], pooled: bool) -> list[Json]:
        """Without pooling there is a row for each token, and none is normalised."""
        shaped = (self._vector(rows)[None] if pooled else self._cut(rows) for rows in results)
        return [{"index": index, "embedding": rows.tolist()} for index, rows in enumerate(shaped)]

    def _cut(self, rows: Vectors) -> Vectors:
        if self.dimensions and self.dimensions > rows.shape[1]:
            raise FieldError("dimensions", f"this model has {rows.shape[1]}, got {self.dimensions}")
        return rows[:, : self.dimensions]

    def _vector(self, rows: Vectors) -> Vectors:
        vector = self._cut(rows)[0].astype(np.float64)
        match 2 if self.embd_normalize is None else self.embd_normalize:
            case -1:
                length = 1.0
            case 0:
                length = float(np.abs(vector).max()) / _INT16_RANGE
            case p:
                length = float(np.linalg.norm(vector, p))
        return np.asarray(vector / (length or 1), np.float32)

    def _encoded(self, vector: Vectors) -> object:
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()
