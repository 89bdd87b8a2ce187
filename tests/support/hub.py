"""A model hub on loopback, which serves the folders under its root to the real hub client."""

import contextlib
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.requests = []
        self.commits = {}  # the files of each that a client has heard of
        self.takes_ranges = True
        self.stalls = False  # downloads stop half-way, until the client leaves
        self.drops = 0  # this many downloads break off half-way
        self.damages = False  # downloads arrive backwards

    def publish(self, repo, name, model):
        path = self.root / repo / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(model.read_bytes())
        return path

    def commit(self, repo):
        """Of what the repository's folder holds now."""
        paths = sorted(path for path in (self.root / repo).rglob("*") if path.is_file())
        files = {str(path.relative_to(self.root / repo)): path.read_bytes() for path in paths}
        hashes = {name: _etag(name, data) for name, data in files.items()}
        commit = hashlib.sha1(str(hashes).encode()).hexdigest()
        self.commits[commit] = files
        return commit

    @property
    def downloads(self):
        return [request.name for request in self.requests if request.range]

    @property
    def ranges(self):
        return [request.range for request in self.requests if request.range]


def _etag(name, data):
    """Weights are in Git LFS, and other files in git itself."""
    if name.endswith((".gguf", ".safetensors")):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        pattern = r"(?:/api/models)?/([^/]+/[^/?]+)(?:/(?:resolve|revision)/(\w+)(?:/(.*))?)?"
        repo, commit, self.name = re.match(pattern, unquote(self.path)).groups()
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.range = asked and (int(asked[1]), int(asked[2]) + 1)
        hub.requests.append(self)
        if not (hub.root / repo).exists():
            return self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        commit = hub.commit(repo) if commit in (None, "main") else commit
        if commit not in hub.commits:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if self.command == "HEAD":
            data = hub.commits[commit][self.name]
            facts = {"Content-Length": len(data), "ETag": f'"{_etag(self.name, data)}"'}
            return self.answer(200, b"", facts)
        if self.name:
            return self.send_file(hub.commits[commit][self.name])
        files = [{"rfilename": name} for name in hub.commits[commit]]
        return self.answer(200, json.dumps({"id": repo, "sha": commit, "siblings": files}).encode())

    do_HEAD = do_GET

    def send_file(self, data):
        hub, status = self.server, 200
        if hub.takes_ranges and self.range:
            status, data = 206, data[slice(*self.range)]
        hub.drops -= 1
        sent = data[: len(data) // 2] if hub.stalls or hub.drops >= 0 else data
        self.answer(status, sent[::-1] if hub.damages else sent, {"Content-Length": len(data)})
        if hub.stalls:
            self.rfile.read()

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):  # the client has what it wanted
            self.wfile.write(body)

    def log_message(self, *_):
        pass
