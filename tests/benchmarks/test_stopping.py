"""Stopping a server, with stand-ins for what the two do on SIGTERM."""

import sys

import pytest

from benchmarks import server as module
from benchmarks.server import Server

LISTENER = """
import http.server, signal, sys, threading, time

class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"{}")

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
listener = http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Health)
threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
signal.sigwait([signal.SIGTERM])
"""
HANGS = "signal.sigwait([signal.SIGTERM]); sys.exit(1)"
SAVES = """
listener.shutdown()
listener.server_close()
time.sleep(1.5)
sys.exit(len(signal.sigpending()))
"""


@pytest.mark.parametrize(
    ("then", "second_signals"), [(HANGS, 1), (SAVES, 0)], ids=["hangs", "saves"]
)
def test_only_a_server_that_still_listens_is_told_twice(
    then, second_signals, tmp_path, monkeypatch
):
    monkeypatch.setattr(module, "GRACE", 1)
    server = Server([sys.executable, "-c", LISTENER + then], {}, tmp_path)
    try:
        server.start()
        server.stop()
    finally:
        server.kill()
    assert server.process.returncode == second_signals
