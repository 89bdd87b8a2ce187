"""POST /v1/rerank, in llama-server's and Cohere's shape, and in that of Hugging Face's TEI."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from slotwise.core.errors import FieldError
from slotwise.core.messages import Json
from slotwise.protocols import limits
from slotwise.protocols.adapters import AdaptedBody
from slotwise.protocols.body import missing
from slotwise.protocols.writer import new_id


class Document(Struct):
    text: str


class RerankBody(AdaptedBody):
    unsupported: ClassVar = {"rank_fields": "put all that counts into each document's text"}

    query: str
    documents: list[str | Document] | None = None
    texts: list[str] | None = None  # TEI's name for them, which asks for its reply too
    top_n: Annotated[int, Meta(ge=0)] | None = None
    return_documents: bool | None = None
    return_text: bool | None = None
    truncate: bool | None = None
    max_tokens_per_doc: Annotated[int, Meta(ge=1)] | None = None  # it implies `truncate`

    @property
    def param(self) -> str:
        return "texts" if self.documents is None else "documents"

    def inputs(self) -> list[str]:
        given = self.texts if self.documents is None else self.documents
        if given is None:
            raise missing("documents")
        if not 0 < len(given) <= limits.EMBEDDING_INPUTS:
            raise FieldError(self.param, f"expected 1 to {limits.EMBEDDING_INPUTS} of them")
        return [each if isinstance(each, str) else each.text for each in given]

    def reply(self, scores: Sequence[float], model: str, tokens: int) -> Json | list[Json]:
        """The best first. Scores are the model's own, so they may lie outside 0 to 1."""
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n]
        texts, echoes = self.inputs(), self.return_documents or self.return_text
        if self.documents is None:
            return [
                {"index": at, "score": scores[at]} | ({"text": texts[at]} if echoes else {})
                for at in best
            ]
        results = [
            {"index": at, "relevance_score": scores[at]}
            | ({"document": {"text": texts[at]}} if echoes else {})
            for at in best
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        named = {"id": new_id("rerank-"), "object": "list", "model": model}
        return named | {"results": results, "usage": usage}
