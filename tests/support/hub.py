"""A model hub on loopback, which serves the folders under its root to the real hub client."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.requests = []
        self.stalls = False  # downloads stop one byte short, until the client leaves

    def publish(self, repo, name, model):
        path = self.root / repo / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(model.read_bytes())
        return path

    @property
    def downloads(self):
        paths = (request.path for request in self.requests if request.command == "GET")
        return [path.split("/", 5)[5] for path in paths if "/resolve/" in path]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self)
        pattern = r"(?:/api/models)?/([^/]+/[^/?]+)(?:/resolve/\w+/(.*))?"
        repo, name = re.match(pattern, self.path).groups()
        folder = self.server.root / repo
        if not folder.exists():
            return self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        if name:
            return self.answer(200, (folder / name).read_bytes(), {"X-Repo-Commit": COMMIT})
        files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*.*")]
        return self.answer(200, json.dumps({"id": repo, "siblings": files}).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        headers |= {"Content-Length": len(body), "ETag": hashlib.sha256(body).hexdigest()}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.server.stalls and self.command == "GET" and "/resolve/" in self.path:
            self.wfile.write(body[:-1])
            self.rfile.read()
        else:
            self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass
