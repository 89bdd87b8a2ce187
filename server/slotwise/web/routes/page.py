"""The page at /: the files in static/, sent as they are. It is a client like any other."""

from pathlib import Path

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from slotwise.core.settings import ServerSettings
from slotwise.web.routing import Router

_FOLDER = Path(__file__).parents[1] / "static"
# Not `mimetypes`: it asks the system, and a browser refuses a module of the wrong type.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# The page never parses a string as HTML. Should that change, the browser still runs no script
# but these files, and sends nothing to another site.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def router(settings: ServerSettings) -> Router:
    files = {file.name: file for file in sorted(_FOLDER.iterdir()) if file.suffix in _TYPES}
    aliases = [f"/static/{name}" for name in files if name != "index.html"]
    if settings.path_prefix:
        aliases.append("")
    router = Router(public=True)

    @router.on("GET", "/", *aliases)
    async def page(request: Request) -> Response:
        """A chat, and a live view of the server"""
        path = request.scope["path"]
        file = files.get(path.rpartition("/")[2] or "index.html")
        if file is None:  # the bare prefix, from where the page's relative links would miss
            return RedirectResponse(f"{path}/")
        return Response(file.read_bytes(), headers=_HEADERS, media_type=_TYPES[file.suffix])

    return router
