"""The routes of embedding and reranking models."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from slotwise.chat.tokens.encoding import refuse_hopeless
from slotwise.chat.tokens.inputs import Pair, PairEncoder, head, wrapping
from slotwise.core.adapters import mix
from slotwise.core.embedding import packed
from slotwise.core.errors import ContextOverflow, FieldError, RequestError
from slotwise.engine.client import MODEL_REPLACED
from slotwise.protocols import limits
from slotwise.protocols.adapters import AdaptedBody
from slotwise.protocols.embeddings import EmbeddingsBody, Vectors
from slotwise.protocols.rerank import RerankBody
from slotwise.protocols.writer import RawPrompt
from slotwise.web.replies import DeferredResponse, JsonResponse
from slotwise.web.routing import Body, EmbedderDep, RerankerDep, Router
from slotwise.web.served_model import ServedModel
from slotwise.web.state import loaded
from slotwise.web.threads import in_thread

router = Router()


@router.on("POST", "/v1/embeddings")
async def openai(request: Request, model: EmbedderDep, body: Body[EmbeddingsBody]) -> Response:
    """Embed texts"""
    if not _is_pooled(model):
        raise RequestError(
            "this model gives a vector for each token: start the server with --pooling mean, "
            "cls or last, or use /embeddings"
        )
    inputs = await in_thread(_tokenize, model, body)
    name, tokens = model.preprocessor.serving.model, sum(map(len, inputs))
    return _embed(request, model, body, inputs, lambda rows: body.openai_reply(rows, name, tokens))


@router.on("POST", "/embeddings", "/embedding")
async def native(request: Request, model: EmbedderDep, body: Body[EmbeddingsBody]) -> Response:
    """Embed texts, or each of their tokens"""
    pooled = _is_pooled(model)
    inputs = await in_thread(_tokenize, model, body)
    return _embed(request, model, body, inputs, lambda rows: body.native_reply(rows, pooled))


@router.on("POST", "/v1/rerank", "/rerank", "/v1/reranking", "/reranking", "/v2/rerank")
async def rerank(request: Request, model: RerankerDep, body: Body[RerankBody]) -> Response:
    """Order documents by their relevance to a query"""
    model.require("reranking")
    pairs = await in_thread(_pairs, model, body)
    inputs, splits = [pair.tokens for pair in pairs], [pair.split for pair in pairs]

    def reply(results: list[Vectors]) -> object:
        scores = [float(rows[0, 0]) for rows in results]
        return body.reply(scores, model.name, sum(map(len, inputs)))

    return _embed(request, model, body, inputs, reply, splits)


def _is_pooled(model: ServedModel) -> bool:
    model.require("embedding")
    return model.settings.pooling != "none"


def _embed(
    request: Request,
    model: ServedModel,
    body: AdaptedBody,
    inputs: list[list[int]],
    reply: Callable[[list[Vectors]], object],
    splits: Sequence[int] = (),
) -> Response:
    """A micro-batch at a time: requests take turns, and a long one does not look like a hang."""

    preprocessor, scales = model.preprocessor, body.adapter_scales(model.adapter_scales)

    async def compute() -> Response:
        results: list[Vectors] = []
        async with loaded(request, model):
            if model.preprocessor is not preprocessor:
                raise RequestError(MODEL_REPLACED, status=503)
            adapters = mix(model.bounds.adapters, scales)
            for batch in packed(inputs, model.settings.n_ubatch, len(inputs)):
                if await request.is_disconnected():
                    raise ClientDisconnect
                own = splits[len(results) : len(results) + len(batch)]
                results += await model.engine.embed(batch, [*own], adapters)
        return await in_thread(lambda: JsonResponse(reply(results)))

    return DeferredResponse(compute)


def _tokenize(model: ServedModel, body: EmbeddingsBody) -> list[list[int]]:
    n_ctx, n_embd = model.bounds.n_ctx, model.bounds.n_embd
    most = limits.EMBEDDING_TOKENS if _is_pooled(model) else limits.EMBEDDING_VALUES // n_embd
    inputs, total = [], 0
    for index, prompt in enumerate(body.inputs()):
        param = f"input[{index}]"
        _refuse_foreign_ids(model, prompt, param)
        with _blaming(param, n_ctx):
            if body.truncate:
                prompt = _truncated(model, prompt, n_ctx, param)
            # No reply follows, so an input may fill the whole context.
            inputs.append(model.preprocessor.tokens(prompt, n_ctx + 1, param))
        total += len(inputs[-1])
        if total > most:
            raise FieldError("input", f"over {most} tokens in one request")
    return inputs


def _refuse_foreign_ids(model: ServedModel, prompt: RawPrompt, param: str) -> None:
    size = model.preprocessor.vocabulary.size
    if token := next((part for part in prompt if isinstance(part, int) and part >= size), None):
        raise FieldError(
            param,
            f"token ids run from 0 to {size - 1}, got {token}; send text, not another tokenizer's "
            "ids (in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False)",
        )


def _truncated(model: ServedModel, prompt: RawPrompt, n_ctx: int, param: str) -> list[int]:
    """A text keeps the special tokens that close it, where some models pool."""
    vocabulary = model.preprocessor.vocabulary
    match prompt:
        case [str(text)]:
            opening, closing = wrapping(vocabulary)
            room = n_ctx - len(opening) - len(closing)
            return opening + head(text, room, vocabulary, special=True) + closing
    return model.preprocessor.tokenize(prompt, param, add_special=True, most=n_ctx)[:n_ctx]


def _pairs(model: ServedModel, body: RerankBody) -> list[Pair]:
    n_ctx, vocabulary, documents = model.bounds.n_ctx, model.preprocessor.vocabulary, body.inputs()
    with _blaming("query", n_ctx):
        refuse_hopeless(body.query, vocabulary, n_ctx)
        encoder = PairEncoder(vocabulary, vocabulary.metadata, body.query)
        if (length := len(encoder.encode("").tokens)) >= n_ctx:
            raise ContextOverflow(length + 1, n_ctx)
    pairs, total = [], 0
    for index, document in enumerate(documents):
        with _blaming(f"{body.param}[{index}]", n_ctx):
            if body.truncate or body.max_tokens_per_doc:
                most = min(body.max_tokens_per_doc or n_ctx, n_ctx)
                pair = encoder.truncated(document, most, n_ctx)
            else:
                refuse_hopeless(document, vocabulary, n_ctx)
                pair = encoder.encode(document)
            if len(pair.tokens) > n_ctx:
                raise ContextOverflow(len(pair.tokens), n_ctx)
        pairs.append(pair)
        total += len(pair.tokens)
        if total > limits.EMBEDDING_TOKENS:
            raise FieldError(body.param, f"over {limits.EMBEDDING_TOKENS} tokens in one request")
    return pairs


@contextmanager
def _blaming(param: str, n_ctx: int) -> Iterator[None]:
    try:
        yield
    except ContextOverflow as overflow:
        error = ContextOverflow(overflow.n_prompt_tokens, n_ctx)
        advice = "" if param == "query" else ', or send "truncate": true'
        error.param, error.message = param, f"{param}: {error.message}{advice}"
        raise error from None
