"""Who is let in.

With API keys, the key decides alone. Without, programs are let in, and so are pages that this
server served or that --cors-origins lists; any other page must not be able to reach the server
through its reader's browser.
"""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Awaitable
from functools import partial

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from slotwise.core.errors import RequestError
from slotwise.core.settings import ServerSettings

_BEARER = re.compile("^bearer ", re.IGNORECASE)  # llama-server takes a key without it, too
_BROWSER = re.compile("Mozilla/(?!.*PowerShell)")


class AccessPolicy:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._keys = [_digest(key.encode()) for key in settings.api_keys()]
        self._origins = {origin.lower().rstrip("/") for origin in settings.cors_origins}

    def authorize(self, headers: Headers) -> str:
        """Returns a digest of the request's key, or "" on a server without keys."""
        if not self._allows_origin(headers):
            raise RequestError("Cross-origin request not allowed (see --cors-origins)", status=403)
        if not self._keys:
            return ""
        bearer = _BEARER.sub("", headers.get("authorization", ""))
        for given in (bearer, headers.get("x-api-key", "")):
            # Digests are all of one length, and every key is tried: timing tells nothing.
            digest = _digest(given.strip().encode("latin-1"))
            if sum(hmac.compare_digest(digest, key) for key in self._keys):
                return digest
        raise RequestError("Invalid API Key", status=401)

    def with_cors(self, app: ASGIApp) -> ASGIApp:
        """Every allowed origin gets CORS headers, but only a listed one may send credentials."""
        cors = partial(
            CORSMiddleware,
            app,
            allow_origin_regex=".*",
            allow_methods=self._settings.cors_methods.upper().replace(",", " ").split(),
            allow_headers=self._settings.cors_headers.replace(",", " ").split(),
            expose_headers=["x-request-id", "retry-after"],
        )
        listed, unlisted = cors(allow_credentials=self._settings.cors_credentials), cors()

        def choose(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
            headers = Headers(scope=scope)
            if "origin" not in headers or not self._allows_origin(headers):
                return app(scope, receive, send)
            chosen = listed if self._is_listed(headers["origin"].lower()) else unlisted
            return chosen(scope, receive, send)

        return choose

    def _allows_origin(self, headers: Headers) -> bool:
        origin, site = headers.get("origin", "").lower(), headers.get("sec-fetch-site")
        if self._keys or self._is_listed(origin):
            return True
        host = headers.get("host", "localhost").lower()
        own = {f"http://{host}", f"https://{host}"}
        # Anyone can point a name of their own at this machine, and so be of the same origin.
        is_ours = _is_unforgeable(host) or not own.isdisjoint(self._origins)
        if origin:
            return is_ours and origin in own
        if site:  # not Sec-Fetch-Mode, which Node's fetch sends too
            return is_ours and site in ("same-origin", "none")
        # A program, or a page's GET to its own origin over plain HTTP.
        is_browser = _BROWSER.match(headers.get("user-agent", ""))
        return is_ours or not (is_browser or "localhost" in self._origins)

    def _is_listed(self, origin: str) -> bool:
        return "*" in self._origins or ("://" in origin and origin in self._origins)


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def _is_unforgeable(host: str) -> bool:
    """Whether a Host header names localhost or an IP address."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost"
    return True
