"""The error shapes of OpenAI, with llama-server's types and codes, and of Anthropic."""

from slotwise.core.errors import ContextOverflow, RequestError
from slotwise.core.messages import Json

_OPENAI_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {500: "api_error", 501: "api_error", 503: "overloaded_error"}


def openai_error(error: RequestError) -> Json:
    body: Json = {
        "message": error.message,
        "type": _OPENAI_TYPES.get(error.status, "invalid_request_error"),
        "param": error.param,
        "code": error.status,
    }
    if isinstance(error, ContextOverflow):
        body |= {
            "type": "exceed_context_size_error",
            "code": "context_length_exceeded",
            "n_prompt_tokens": error.n_prompt_tokens,
            "n_ctx": error.n_ctx,
        }
    return {"error": body}


def anthropic_error(error: RequestError) -> Json:
    type = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": type, "message": error.message}}
