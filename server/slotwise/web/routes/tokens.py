"""Routes that show what the model would be given, without running it."""

from fastapi import Request, Response
from msgspec import Struct

from slotwise.chat.media import with_markers
from slotwise.core.errors import FieldError
from slotwise.core.images import MARKER
from slotwise.protocols import limits
from slotwise.protocols.fields import check_token
from slotwise.protocols.openai.chat import ChatBody
from slotwise.web.replies import JsonResponse
from slotwise.web.routing import Body, ModelDep, Router
from slotwise.web.threads import for_client, in_thread

router = Router()


class TokenizeBody(Struct):
    content: str | list[int | str] | None = None
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None
    model: str | None = None


class DetokenizeBody(Struct):
    tokens: list[int] | None = None
    model: str | None = None


class _TokenPiece(Struct, gc=False):
    id: int
    piece: str | list[int]  # bytes, where they are not whole characters


@router.on("POST", "/tokenize")
async def tokenize(model: ModelDep, body: Body[TokenizeBody]) -> Response:
    """Text to tokens"""

    def piece(token: int) -> _TokenPiece:
        spelling = model.preprocessor.vocabulary.piece(token)
        try:
            return _TokenPiece(token, spelling.decode())
        except UnicodeDecodeError:
            return _TokenPiece(token, list(spelling))

    def run() -> JsonResponse:
        content = [body.content] if isinstance(body.content, str) else body.content or []
        if sum(len(x.encode()) for x in content if isinstance(x, str)) > limits.TOKENIZE_BYTES:
            reason = f"over {limits.TOKENIZE_BYTES >> 20} MiB of text"
            raise FieldError("content", reason, status=413)
        tokens = model.preprocessor.tokenize(
            content,
            "content",
            add_special=bool(body.add_special),
            parse_special=body.parse_special is not False,
        )
        if not body.with_pieces:
            return JsonResponse({"tokens": tokens})
        pieces = {token: piece(token) for token in set(tokens)}
        return JsonResponse({"tokens": [pieces[token] for token in tokens]})

    return await in_thread(run)


@router.on("POST", "/detokenize")
async def detokenize(model: ModelDep, body: Body[DetokenizeBody]) -> Response:
    """Tokens to text"""
    vocabulary = model.preprocessor.vocabulary

    def run() -> str:
        tokens = [check_token(token, vocabulary, "tokens") for token in body.tokens or ()]
        return vocabulary.detokenize(tokens)

    return JsonResponse({"content": await in_thread(run)})


@router.on("POST", "/apply-template")
async def apply_template(request: Request, model: ModelDep, body: Body[ChatBody]) -> Response:
    """Render a prompt"""

    def render() -> str:
        asked = with_markers(body.request(), lambda: MARKER) if model.has_vision else body.request()
        return model.preprocessor.chat.render(asked)

    return JsonResponse({"prompt": await for_client(request, render)})
