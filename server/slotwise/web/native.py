"""llama-server's own routes for text."""

from slotwise.protocols.exchange import Serving
from slotwise.protocols.native.completion import Completion, NativeBody, completion
from slotwise.protocols.native.infill import InfillBody
from slotwise.web.generation import generate, generating
from slotwise.web.route import Call, Route


def routes() -> list[Route]:
    return [
        Route(
            "POST",
            ("/completion", "/completions"),
            "Continue a text, in llama-server's format",
            generating(completion),
            NativeBody,
        ),
        Route("POST", ("/infill",), "Fill in the middle of a file", _infill, InfillBody),
    ]


async def _infill(call: Call[InfillBody]) -> object:
    service, body = call.service, call.body
    vocabulary, n_ctx = service.model.vocabulary, service.engine.served.n_ctx

    def open_exchange(serving: Serving) -> Completion:
        tokens = body.tokens(vocabulary, vocabulary.fim, n_ctx, service.settings.batch_size)
        return Completion(body, serving, (tokens,))

    return await generate(call, open_exchange)
