"""The way to a running server."""

from collections.abc import Sequence

import httpx

from slotwise.core.errors import StartupError


def remote(url: str, keys: Sequence[str]) -> httpx.Client:
    """`url` may be the server's root, its /v1 or its chat route, with or without a scheme."""
    root = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    headers = {"Authorization": f"Bearer {keys[-1]}"} if keys else {}
    try:
        return httpx.Client(base_url=root if "://" in root else f"http://{root}", headers=headers)
    except httpx.InvalidURL as error:
        raise StartupError(f"--url {url}: {error}") from None
    except UnicodeError:
        raise StartupError("--api-key: a key has ASCII characters only") from None
