"""The Dockerfile's images, built and run by buildah, which needs no daemon."""

import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import httpx
import psutil

from tests.image.base import buildah, debian
from tests.support.server import is_gone, wait_for

ROOT = Path(__file__).parents[2]
USER_ID = 10001


def build(target, **arguments):
    image = f"localhost/slotwise-test-{target}"
    arguments["BASE"] = os.environ.get("BASE") or debian()
    options = ["--isolation=chroot", "--format=docker", "--layers", f"--target={target}"]
    options += [f"--build-arg={name}={value}" for name, value in arguments.items()]
    subprocess.run(["buildah", "bud", *options, "-t", image, ROOT], check=True)
    return image


class Container:
    """It shares this machine's network, so it is told to listen on loopback."""

    def __init__(self, image, folder):
        with socket.create_server(("127.0.0.1", 0)) as sock:
            port = sock.getsockname()[1]
        self.config = json.loads(buildah("inspect", "--type=image", image))["Docker"]["config"]
        self.name = buildah("from", "--pull-never", image)
        self.options = ["--env=LLAMA_ARG_HOST=127.0.0.1", f"--env=LLAMA_ARG_PORT={port}"]
        self.volumes = [f"--volume={folder}{path}:{path}" for path in self.config["Volumes"]]
        for path in self.config["Volumes"]:  # a new volume takes its owner from the image
            Path(f"{folder}{path}").mkdir(exist_ok=True)
            os.chown(f"{folder}{path}", USER_ID, USER_ID)
            # Or buildah 1.28 may mount an anonymous volume in place of ours.
            buildah("config", f"--volume={path}-", self.name)
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=600)

    def start(self, *command, options=(), **popen):
        words = ["--isolation=chroot", *self.options, *options, self.name, "--", *command]
        return subprocess.Popen(["buildah", "run", *words], stdin=subprocess.DEVNULL, **popen)

    def output(self, *command):
        process = self.start(*command, stdout=subprocess.PIPE, text=True)
        text = process.communicate()[0]
        assert process.returncode == 0, text
        return text

    def is_healthy(self):
        kind, command = self.config["Healthcheck"]["Test"]
        assert kind == "CMD-SHELL"
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return self.start("sh", "-c", command, **quiet).wait() == 0

    def chat_once(self, text, *flags, options=()):
        """Start, answer one request, and stop as Docker stops a container."""
        running = self.start(*self.config["Entrypoint"], *flags, options=[*self.volumes, *options])
        try:
            wait_for(lambda: running.poll() is not None or self.is_healthy(), 600)
            messages = [{"role": "user", "content": text}]
            body = {"messages": messages, "max_tokens": 8, "temperature": 0}
            reply = self.http.post("/v1/chat/completions", json=body).raise_for_status().json()
        finally:
            ours = psutil.Process(running.pid).children(recursive=True)
            server = next(process for process in ours if process.name() == "slotwise")
            server.send_signal(signal.SIGTERM)
        assert running.wait(60) == 0
        wait_for(lambda: all(map(is_gone, ours)), 10)
        return reply

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        buildah("rm", self.name)
