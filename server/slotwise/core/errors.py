"""Failures that have a cause the user can act on. Anything else is a bug."""


class StartupError(Exception):
    """The server cannot start. The message is one line that names the cause."""


class RequestError(Exception):
    """A request is refused. Each protocol words this in its own error shape."""

    def __init__(self, message: str, *, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status


class FieldError(RequestError):
    """One field of a request is at fault, and the message starts with its name."""

    def __init__(self, param: str, reason: str, *, status: int = 400) -> None:
        super().__init__(f"{param}: {reason}", param=param, status=status)


class ContextOverflow(RequestError):
    """The prompt does not fit."""

    def __init__(self, n_prompt_tokens: int, n_ctx: int) -> None:
        # Coding agents compact their history on these phrases, and each looks for another one.
        super().__init__(
            f"prompt is too long: {n_prompt_tokens} tokens > {n_ctx} maximum "
            f"(context_length_exceeded). This model's maximum context length is {n_ctx} tokens; "
            f"request ({n_prompt_tokens} tokens) exceeds the available context size "
            f"({n_ctx} tokens), try increasing it"
        )
        self.n_prompt_tokens = n_prompt_tokens
        self.n_ctx = n_ctx
