"""OpenAI's error shape, with llama-server's types and codes."""

from slotwise.core.errors import ContextOverflow, RequestError
from slotwise.core.messages import Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}


def word(error: RequestError) -> Json:
    body: Json = {
        "message": error.message,
        "type": _TYPES.get(error.status, "invalid_request_error"),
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
