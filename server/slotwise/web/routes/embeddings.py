"""The routes of --embeddings."""

from collections.abc import Callable

from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from slotwise.core.embedding import packed, pooling
from slotwise.core.errors import ContextOverflow, FieldError, RequestError
from slotwise.protocols import limits
from slotwise.protocols.embeddings import EmbeddingsBody, Vectors
from slotwise.web.replies import DeferredResponse, JsonResponse
from slotwise.web.routing import Body, ModelDep, Router
from slotwise.web.state import ServedModel, in_thread

router = Router()


@router.on("POST", "/v1/embeddings")
async def openai(request: Request, model: ModelDep, body: Body[EmbeddingsBody]) -> Response:
    """Embed texts"""
    if not _is_pooled(model):
        raise RequestError(
            "this model gives a vector for each token: start the server with --pooling mean, "
            "cls or last, or use /embeddings"
        )
    inputs = await in_thread(_tokenize, model, body)
    name, tokens = model.preprocessor.serving.model, sum(map(len, inputs))
    return _embed(request, model, inputs, lambda rows: body.openai_reply(rows, name, tokens))


@router.on("POST", "/embeddings", "/embedding")
async def native(request: Request, model: ModelDep, body: Body[EmbeddingsBody]) -> Response:
    """Embed texts, or each of their tokens"""
    pooled = _is_pooled(model)
    inputs = await in_thread(_tokenize, model, body)
    return _embed(request, model, inputs, lambda rows: body.native_reply(rows, pooled))


def _is_pooled(model: ServedModel) -> bool:
    if not model.settings.embeddings:
        raise RequestError("embeddings are off; start the server with --embeddings", status=501)
    return pooling(model.settings.pooling, model.preprocessor.vocabulary.metadata) != "none"


def _embed(
    request: Request,
    model: ServedModel,
    inputs: list[list[int]],
    reply: Callable[[list[Vectors]], object],
) -> Response:
    """A micro-batch at a time: requests take turns, and a long one does not look like a hang."""

    async def compute() -> Response:
        results: list[Vectors] = []
        for batch in packed(inputs, model.settings.n_ubatch, len(inputs)):
            if await request.is_disconnected():
                raise ClientDisconnect
            results += await model.engine.embed(batch)
        return await in_thread(lambda: JsonResponse(reply(results)))

    return DeferredResponse(compute)


def _tokenize(model: ServedModel, body: EmbeddingsBody) -> list[list[int]]:
    n_ctx, n_embd = model.engine.served.n_ctx, model.engine.served.n_embd
    most = limits.EMBEDDING_TOKENS if _is_pooled(model) else limits.EMBEDDING_VALUES // n_embd
    inputs, total = [], 0
    for index, prompt in enumerate(body.inputs()):
        param = f"input[{index}]"
        try:  # no reply follows, so an input may fill the whole context
            inputs.append(model.preprocessor.tokens(prompt, n_ctx + 1, param))
        except ContextOverflow as overflow:
            error = ContextOverflow(overflow.n_prompt_tokens, n_ctx)
            error.param = param
            raise error from None
        total += len(inputs[-1])
        if total > most:
            raise FieldError("input", f"over {most} tokens in one request")
    return inputs
