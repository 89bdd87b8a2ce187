"""Fetching the web UI's libraries."""

import os
import shutil
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

LIBRARIES = Path(__file__).parents[2] / "scripts" / "libraries"


def test_a_registry_without_them_is_named_as_the_cause(tmp_path):
    script = shutil.copytree(LIBRARIES, tmp_path / "scripts" / "libraries") / "fetch.py"
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as mirror:
        Thread(target=mirror.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{mirror.server_port}/"
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "NPM_CONFIG_REGISTRY": url}
        done = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
        mirror.shutdown()
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert url in done.stderr and "can name a mirror" in done.stderr
