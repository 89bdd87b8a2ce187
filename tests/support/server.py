"""A real slotwise process on a free loopback port.

with Server(model, "-np", 2) as server:
    server.openai.chat.completions.create(...)
    server.http.get("/slots")
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families


def wait_for(condition, seconds=60):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def events(response):
    """The data of each server-sent event as it arrives: JSON, or the closing "[DONE]"."""
    pending = b""
    for chunk in response.iter_bytes():  # not iter_lines, which also splits at U+2028 and the like
        *lines, pending = (pending + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data: "):
                yield "[DONE]" if line == b"data: [DONE]" else json.loads(line[6:])


class Server:
    """Flags go after the defaults, and so replace them. `key` is what the clients send.

    Each server has a scratch folder for its disk cache, unless given a `--cache-dir`.
    With `wait=False` the constructor returns at once: call `wait()` or `exit_code()`.
    `launcher` is a command that execs the server, such as nohup.
    """

    def __init__(self, model, *flags, key=None, env=None, wait=True, launcher=()):
        self._scratch = tempfile.TemporaryDirectory(prefix="slotwise-")
        self.folder = Path(self._scratch.name)
        self.key = key
        defaults = ["--port", 0, "-t", 1, "--cache-dir", self.folder / "cache"]
        defaults += ["-m", model] if model else []
        command = [*launcher, sys.executable, "-m", "slotwise", *map(str, [*defaults, *flags])]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_A")}
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=inherited | (env or {}),
            )
        self.pid = self.process.pid
        if wait:
            self.wait()

    def wait(self):
        """Wait for the start-up summary, which names the port."""
        try:
            self.url = wait_for(self._announced_url, 120)
        except BaseException:
            self.close()
            raise
        return self

    def _announced_url(self):
        assert self.process.poll() is None, f"slotwise ended:\n{self.log}"
        found = re.search(r"url +(https?://[^\s,\\]+)[\s,\\]", self.log)
        return found and found[1]

    @property
    def log(self):
        """All that the server has printed so far."""
        return (self.folder / "log").read_text(errors="replace")

    @cached_property
    def http(self):
        headers = {"authorization": f"Bearer {self.key}"} if self.key else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    @cached_property
    def openai(self):
        import openai  # slow to import, and the benchmarks do without

        client = openai.DefaultHttpxClient(trust_env=False)
        key = self.key or "none"
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=client
        )

    def post(self, path, **body):
        """The JSON of a reply that must succeed."""
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    @contextmanager
    def stream(self, path, **body):
        """The events of a stream that must start. Leaving the block hangs up."""
        with self.http.stream("POST", path, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            yield events(response)

    def connect(self):
        """A bare socket, for what no well-behaved client does."""
        url = httpx.URL(self.url)
        return socket.create_connection((url.host, url.port), timeout=60)

    def send(self, path, **body):
        """Send a request and read nothing. Closing the returned socket hangs up."""
        data, sock = json.dumps(body), self.connect()
        sock.sendall(f"POST {path} HTTP/1.1\r\ncontent-length: {len(data)}\r\n\r\n{data}".encode())
        return sock

    def busy_slots(self):
        return [slot for slot in self.http.get("/slots").json() if slot["is_processing"]]

    def children(self, module):
        found = []
        for child in psutil.Process(self.pid).children():
            with suppress(psutil.NoSuchProcess):
                if module in child.cmdline():
                    found.append(child)
        return found

    def workers(self):
        """The process that holds the model, unless it is asleep or has died."""
        return self.children("slotwise.engine.worker")

    @property
    def worker(self):
        return wait_for(self.workers)[0]

    def metrics(self):
        """Each sample by its name, such as `slotwise:cache_bytes{tier=ram}`."""
        samples = {}
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                labels = ",".join(f"{k}={v}" for k, v in sorted(sample.labels.items()))
                samples[f"{sample.name}{{{labels}}}" if labels else sample.name] = sample.value
        return samples

    def exit_code(self, seconds=60):
        return self.process.wait(seconds)

    def stop(self):
        """Stop as a service manager does, so that the cache is saved. Returns the exit code."""
        self.process.terminate()
        return self.exit_code()

    def close(self):
        for name in ("http", "openai"):
            if name in vars(self):
                getattr(self, name).close()
        if self.process.poll() is None:
            for child in psutil.Process(self.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):  # a sandbox ends with its parent
                    child.kill()
            self.process.kill()
            self.process.wait()
        self._scratch.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
