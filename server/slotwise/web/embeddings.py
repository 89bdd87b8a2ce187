"""The routes of --embeddings."""

from starlette.requests import ClientDisconnect

from slotwise.core.embedding import packed, pooling
from slotwise.core.errors import ContextOverflow, RequestError
from slotwise.protocols import limits
from slotwise.protocols.embeddings import EmbeddingsBody, Rows
from slotwise.web.replies import JsonReply
from slotwise.web.route import Call, Route


def routes() -> list[Route]:
    return [
        Route("POST", ("/v1/embeddings",), "Embed texts", _openai, EmbeddingsBody),
        Route(
            "POST",
            ("/embeddings", "/embedding"),
            "Embed texts, or each of their tokens",
            _native,
            EmbeddingsBody,
        ),
    ]


async def _openai(call: Call[EmbeddingsBody]) -> JsonReply:
    if not _is_pooled(call):
        raise RequestError(
            "this model gives a vector for each token: start the server with --pooling mean, "
            "cls or last, or use /embeddings"
        )
    results, tokens = await _embed(call)
    name = call.service.model.serving.model
    return await call.service.in_thread(
        lambda: JsonReply(call.body.openai_reply(results, name, tokens))
    )


async def _native(call: Call[EmbeddingsBody]) -> JsonReply:
    pooled = _is_pooled(call)
    results, _ = await _embed(call)
    return await call.service.in_thread(lambda: JsonReply(call.body.native_reply(results, pooled)))


def _is_pooled(call: Call[EmbeddingsBody]) -> bool:
    settings = call.service.settings
    if not settings.embeddings:
        raise RequestError("embeddings are off; start the server with --embeddings", status=501)
    return pooling(settings.pooling, call.service.model.vocabulary.metadata) != "none"


async def _embed(call: Call[EmbeddingsBody]) -> tuple[list[Rows], int]:
    """A pass at a time: requests take turns, and a long one does not look like a hung worker."""
    service = call.service
    inputs = await service.in_thread(_tokenize, call)
    results: list[Rows] = []
    for run in packed(inputs, service.settings.ubatch_size, len(inputs)):
        if await call.request.is_disconnected():
            raise ClientDisconnect
        results += await service.engine.embed(run)
    return results, sum(map(len, inputs))


def _tokenize(call: Call[EmbeddingsBody]) -> list[list[int]]:
    served = call.service.engine.served
    n_ctx = served.n_ctx
    most = limits.EMBEDDING_TOKENS if _is_pooled(call) else limits.EMBEDDING_VALUES // served.n_embd
    inputs, total = [], 0
    for index, prompt in enumerate(call.body.inputs()):
        param = f"input[{index}]"
        try:  # no reply follows, so an input may fill the whole context
            inputs.append(call.service.model.tokens(prompt, n_ctx + 1, param))
        except ContextOverflow as overflow:
            error = ContextOverflow(overflow.n_prompt_tokens, n_ctx)
            error.param = param
            raise error from None
        total += len(inputs[-1])
        if total > most:
            raise RequestError(f"input: over {most} tokens in one request", param="input")
    return inputs
