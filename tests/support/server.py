"""A real slotwise process on a free loopback port.

with Server(model, "-np", 2) as server:
    server.openai.chat.completions.create(...)
    server.http.get("/slots")
"""

import os
import re
import subprocess
import sys
import tempfile
import time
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
        time.sleep(0.01)
    return value


class Server:
    """Flags go after the defaults, and so replace them. `key` is what the clients send.

    Each server has a scratch folder for its disk cache, unless given a `--cache-dir`.
    With `wait=False` the constructor returns at once: call `wait()` or `exit_code()`.
    """

    def __init__(self, model, *flags, key=None, env=None, wait=True):
        self._scratch = tempfile.TemporaryDirectory(prefix="slotwise-")
        self.folder = Path(self._scratch.name)
        self.key = key
        defaults = ["-m", model, "--port", 0, "-t", 1, "--cache-dir", self.folder / "cache"]
        command = [sys.executable, "-m", "slotwise", *map(str, [*defaults, *flags])]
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

    @property
    def worker(self):
        """The process that holds the model: the largest child."""
        return max(psutil.Process(self.pid).children(), key=lambda child: child.memory_info().rss)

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
                child.kill()
            self.process.kill()
            self.process.wait()
        self._scratch.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
