"""The web UI at / and the API's viewer at /docs: the files in static/, sent as they are.

Both are clients like any other, so the files need no key.
"""

from pathlib import Path

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from slotwise.core.errors import RequestError
from slotwise.core.settings import ServerSettings
from slotwise.web.routing import Router

_FOLDER = Path(__file__).parents[1] / "static"
# Not `mimetypes`: it asks the system, and a browser refuses a module of the wrong type.
_TYPES = {
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
    ".woff2": "font/woff2",
}
# What /docs needs, and so what is left with --no-ui.
_DOCS_FILES = ("docs.", "api.", "key.", "dom.", "icon", "base.", "vendor/swagger-ui-dist/")
# Whatever a model writes, the browser runs no script but these files and asks no other site for
# anything. Style attributes align tables and formulas.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; style-src-attr 'unsafe-inline'; "
    "img-src 'self' data:; font-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'"
)
# On the chat page, only the sanitiser can turn a string into HTML.
_CHAT_POLICY = f"{_POLICY}; require-trusted-types-for 'script'; trusted-types dompurify"


def router(settings: ServerSettings) -> Router:
    found = (file for file in _FOLDER.rglob("*") if file.suffix in _TYPES)
    files = {file.relative_to(_FOLDER).as_posix(): file for file in found}
    router = Router(public=True)

    @router.on("GET", "/static/{name:path}")
    async def static(name: str) -> Response:
        """A file of the web UI or of /docs"""
        if name not in files or not (settings.ui or name.startswith(_DOCS_FILES)):
            raise RequestError(f"there is no file {name!r:.200}", status=404)
        return _send(files[name], _TYPES[files[name].suffix], _POLICY)

    @router.on("GET", "/docs")
    async def docs() -> Response:
        """Browse the API"""
        return _page("docs.html", _POLICY)

    async def chat(request: Request) -> Response:
        """A chat, and a live view of the server"""
        path = request.scope["path"]
        if not path.endswith("/"):  # the bare prefix, from where relative links would miss
            return RedirectResponse(f"{path}/")
        return _page("index.html", _CHAT_POLICY)

    if settings.ui:
        router.on("GET", "/", *([""] if settings.path_prefix else []))(chat)
    return router


def _page(name: str, policy: str) -> Response:
    if not (_FOLDER / "vendor").exists():
        cure = "install slotwise again, or run scripts/libraries/fetch.py, and restart it"
        raise RequestError(f"the web UI's libraries were not fetched: {cure}", status=503)
    return _send(_FOLDER / name, "text/html", policy)


def _send(file: Path, media_type: str, policy: str) -> Response:
    headers = {
        "content-security-policy": policy,
        "x-content-type-options": "nosniff",
        "x-dns-prefetch-control": "off",  # or a browser may look up the host of a model's link
        "referrer-policy": "no-referrer",
        "cache-control": "no-cache",
    }
    return Response(file.read_bytes(), headers=headers, media_type=media_type)
