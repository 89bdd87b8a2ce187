"""Routes that show what the model would be given, without running it."""

from msgspec import Struct

from slotwise.core.errors import RequestError
from slotwise.core.messages import Json
from slotwise.protocols import limits
from slotwise.protocols.knobs import check_token
from slotwise.protocols.openai.chat_request import ChatBody
from slotwise.web.replies import JsonReply
from slotwise.web.route import Call, Route


class TokenizeBody(Struct):
    content: str | list[int | str] | None = None
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None


class DetokenizeBody(Struct):
    tokens: list[int] | None = None


class _Piece(Struct, gc=False):
    id: int
    piece: str | list[int]  # bytes, where they are not whole characters


def routes() -> list[Route]:
    return [
        Route("POST", ("/tokenize",), "Text to tokens", _tokenize, TokenizeBody),
        Route("POST", ("/detokenize",), "Tokens to text", _detokenize, DetokenizeBody),
        Route("POST", ("/apply-template",), "Render a prompt", _apply_template, ChatBody),
    ]


async def _tokenize(call: Call[TokenizeBody]) -> JsonReply:
    body, model = call.body, call.service.model

    def piece(token: int) -> _Piece:
        spelling = model.vocabulary.piece(token)
        try:
            return _Piece(token, spelling.decode())
        except UnicodeDecodeError:
            return _Piece(token, list(spelling))

    def run() -> JsonReply:
        content = [body.content] if isinstance(body.content, str) else body.content or []
        if sum(len(x.encode()) for x in content if isinstance(x, str)) > limits.TOKENIZE_BYTES:
            message = f"content: over {limits.TOKENIZE_BYTES >> 20} MiB of text"
            raise RequestError(message, param="content", status=413)
        tokens = model.tokenize(
            content,
            "content",
            add_special=bool(body.add_special),
            parse_special=body.parse_special is not False,
        )
        if not body.with_pieces:
            return JsonReply({"tokens": tokens})
        pieces = {token: piece(token) for token in set(tokens)}
        return JsonReply({"tokens": [pieces[token] for token in tokens]})

    return await call.service.in_thread(run)


async def _detokenize(call: Call[DetokenizeBody]) -> Json:
    vocabulary = call.service.model.vocabulary

    def run() -> str:
        tokens = [check_token(token, vocabulary, "tokens") for token in call.body.tokens or ()]
        return vocabulary.detokenize(tokens)

    return {"content": await call.service.in_thread(run)}


async def _apply_template(call: Call[ChatBody]) -> Json:
    chat = call.service.model.chat
    return {"prompt": await call.service.in_thread(lambda: chat.render(call.body.request()))}
