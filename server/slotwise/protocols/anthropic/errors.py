"""Anthropic's error shape."""

from slotwise.core.errors import RequestError
from slotwise.core.messages import Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    501: "api_error",
    503: "overloaded_error",
}


def word(error: RequestError) -> Json:
    type = _TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": type, "message": error.message}}
