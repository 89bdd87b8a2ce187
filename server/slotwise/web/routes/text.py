"""Chat and text completions: OpenAI's, Anthropic's and llama-server's own."""

from functools import partial

from fastapi import Request, Response

from slotwise.protocols.anthropic.reply import MessagesWriter
from slotwise.protocols.anthropic.request import MessagesBody
from slotwise.protocols.errors import anthropic_error
from slotwise.protocols.native import InfillBody, NativeBody, NativeWriter
from slotwise.protocols.openai.chat import ChatBody, ChatWriter
from slotwise.protocols.openai.completions import CompletionBody, CompletionWriter
from slotwise.web.generation import generate
from slotwise.web.images import prepared
from slotwise.web.replies import JsonResponse
from slotwise.web.routing import Body, ModelDep, Router

router, anthropic = Router(), Router(anthropic_error)


@router.on("POST", "/v1/chat/completions", "/chat/completions")
async def chat_completion(request: Request, model: ModelDep, body: Body[ChatBody]) -> Response:
    """Reply to a conversation"""
    return await generate(request, model, partial(ChatWriter, body))


@router.on("POST", "/v1/completions")
async def text_completion(
    request: Request, model: ModelDep, body: Body[CompletionBody]
) -> Response:
    """Continue a text"""
    return await generate(request, model, partial(CompletionWriter, body))


@router.on("POST", "/v1/chat/completions/input_tokens", "/chat/completions/input_tokens")
async def count_chat(request: Request, model: ModelDep, body: Body[ChatBody]) -> Response:
    """Count a conversation's tokens"""
    count = await prepared(request, model, body.request, model.preprocessor.count)
    return JsonResponse({"object": "response.input_tokens", "input_tokens": count})


@router.on("POST", "/completion", "/completions")
async def native_completion(request: Request, model: ModelDep, body: Body[NativeBody]) -> Response:
    """Continue a text, in llama-server's format"""
    return await generate(request, model, partial(NativeWriter, body))


@router.on("POST", "/infill")
async def infill(request: Request, model: ModelDep, body: Body[InfillBody]) -> Response:
    """Fill in the middle of a file"""
    return await generate(request, model, partial(NativeWriter, body))


@anthropic.on("POST", "/v1/messages")
async def message(request: Request, model: ModelDep, body: Body[MessagesBody]) -> Response:
    """Create a message"""
    return await generate(request, model, partial(MessagesWriter, body))


@anthropic.on("POST", "/v1/messages/count_tokens")
async def count_message(request: Request, model: ModelDep, body: Body[MessagesBody]) -> Response:
    """Count a message's input tokens"""
    count = await prepared(request, model, body.request, model.preprocessor.count)
    return JsonResponse({"input_tokens": count})
