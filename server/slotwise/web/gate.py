"""Who is let in.

With API keys, the key decides alone. Without, programs are let in, and so are pages that this
server served or that --cors-origins lists; any other page must not be able to drive the model
through its reader's browser.
"""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from slotwise.core.errors import RequestError
from slotwise.core.settings import Settings
from slotwise.protocols.openai.errors import word
from slotwise.web.journal import Entry, entry_of
from slotwise.web.replies import refusal
from slotwise.web.route import Route

_BEARER = re.compile("^bearer ", re.IGNORECASE)  # llama-server takes a key without it, too


class Gate:
    def __init__(
        self, app: ASGIApp, settings: Settings, find: Callable[[str, str], Route | None]
    ) -> None:
        self._app = app
        self._settings = settings
        self._find = find
        self._keys = [_digest(key.encode()) for key in settings.api_keys()]
        self._origins = {origin.lower().rstrip("/") for origin in settings.cors_origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._admit(scope, Headers(scope=scope), entry_of(scope))(scope, receive, send)

    def _admit(self, scope: Scope, headers: Headers, entry: Entry) -> ASGIApp:
        route = self._find(scope["method"], scope["path"])
        if route:
            entry.route = route.paths[0]
        welcome = bool(self._keys) or self._browser_may(headers)
        if welcome and "origin" in headers:
            entry.headers += self._cors_headers(headers["origin"])
            if scope["method"] == "OPTIONS":  # a preflight carries no key
                return self._preflight(headers)
        if route and route.public:
            return self._app
        if not welcome:
            error = RequestError(
                "Cross-origin request not allowed (see --cors-origins)", status=403
            )
        elif self._keys and not self._identify(headers, entry):
            error = RequestError("Invalid API Key", status=401)
        else:
            return self._app
        return refusal(error, route.wording if route else word, entry)

    def _identify(self, headers: Headers, entry: Entry) -> bool:
        bearer = _BEARER.sub("", headers.get("authorization", ""))
        for given in (bearer, headers.get("x-api-key", "")):
            # Digests are all of one length, and every key is tried: timing tells nothing.
            digest = _digest(given.strip().encode("latin-1"))
            if sum(hmac.compare_digest(digest, key) for key in self._keys):
                entry.owner = digest
                return True
        return False

    def _browser_may(self, headers: Headers) -> bool:
        origin, site = headers.get("origin", "").lower(), headers.get("sec-fetch-site")
        # Not Sec-Fetch-Mode: Node's fetch sends that too, and a browser never sends it alone.
        if (not origin and site is None) or self._listed(origin):
            return True
        host = headers.get("host", "").lower()
        own = {f"http://{host}", f"https://{host}"}
        same_origin = origin in own if origin else site in ("same-origin", "none")
        # Anyone can point a name of their own at this machine, and so be of the same origin.
        return same_origin and (_is_unforgeable(host) or not own.isdisjoint(self._origins))

    def _listed(self, origin: str) -> bool:
        return "*" in self._origins or ("://" in origin and origin in self._origins)

    def _cors_headers(self, origin: str) -> list[tuple[bytes, bytes]]:
        headers = [
            (b"access-control-allow-origin", origin.encode("latin-1")),
            (b"access-control-expose-headers", b"x-request-id, retry-after"),
            (b"vary", b"origin"),
        ]
        if self._settings.cors_credentials and self._listed(origin.lower()):
            headers.append((b"access-control-allow-credentials", b"true"))
        return headers

    def _preflight(self, headers: Headers) -> Response:
        allowed = self._settings.cors_headers
        if allowed == "*":  # to a browser, * never covers Authorization
            allowed = headers.get("access-control-request-headers", "*")
        answer = {
            "access-control-allow-methods": self._settings.cors_methods,
            "access-control-allow-headers": allowed,
            "access-control-max-age": "600",
        }
        return Response(status_code=204, headers=answer)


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
