"""The CPU image, built and run by buildah, which needs no daemon. BASE names its base image."""

import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest

from tests.image.base import buildah, debian
from tests.support.server import is_gone, wait_for

ROOT = Path(__file__).parents[2]
IMAGE, USER_ID = "localhost/slotwise-test", 10001
STORY = [{"role": "user", "content": "Tell me of the sea. " * 150}]


@pytest.fixture(scope="module")
def config():
    base = os.environ.get("BASE") or debian()
    options = ["--isolation=chroot", "--format=docker", "--layers", f"--build-arg=BASE={base}"]
    subprocess.run(["buildah", "bud", *options, "--target=cpu", "-t", IMAGE, ROOT], check=True)
    return json.loads(buildah("inspect", "--type=image", IMAGE))["Docker"]["config"]


class Container:
    """It shares this machine's network, so it is told to listen on loopback."""

    def __init__(self, config, folder):
        with socket.create_server(("127.0.0.1", 0)) as sock:
            port = sock.getsockname()[1]
        self.config, self.name = config, buildah("from", "--pull-never", IMAGE)
        self.options = ["--env=LLAMA_ARG_HOST=127.0.0.1", f"--env=LLAMA_ARG_PORT={port}"]
        self.volumes = [f"--volume={folder}{volume}:{volume}" for volume in config["Volumes"]]
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120)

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

    def chat_once(self, *flags, options=()):
        """Start, answer one request, and stop as Docker stops a container."""
        running = self.start(*self.config["Entrypoint"], *flags, options=[*self.volumes, *options])
        try:
            wait_for(lambda: running.poll() is not None or self.is_healthy(), 120)
            body = {"messages": STORY, "max_tokens": 8, "temperature": 0}
            reply = self.http.post("/v1/chat/completions", json=body).raise_for_status().json()
        finally:
            ours = psutil.Process(running.pid).children(recursive=True)
            ours = [process for process in ours if process.uids().real == USER_ID]
            server = next(p for p in ours if "/opt/slotwise/bin/slotwise" in p.cmdline())
            server.send_signal(signal.SIGTERM)
        assert running.wait(60) == 0
        wait_for(lambda: all(map(is_gone, ours)), 10)
        return reply


@pytest.fixture
def container(config, tmp_path):
    for volume in config["Volumes"]:  # a new volume takes its owner from the image
        Path(f"{tmp_path}{volume}").mkdir()
        os.chown(f"{tmp_path}{volume}", USER_ID, USER_ID)
    container = Container(config, tmp_path)
    yield container
    container.http.close()
    buildah("rm", container.name)


def test_its_user_owns_its_volumes_and_nothing_else(config, container):
    assert (config["User"], set(config["Volumes"])) == ("slotwise", {"/models", "/cache"})
    assert container.output("id", "-u").split() == [str(USER_ID)]
    owners = container.output("stat", "-c", "%U", "/models", "/cache", "/opt/slotwise")
    assert owners.split() == ["slotwise", "slotwise", "root"]


def test_it_runs_on_any_cpu_and_has_no_compiler(container):
    files = container.output("find", "/opt/slotwise", "/usr/bin", "-printf", "%f\\n").split()
    assert len({name for name in files if name.startswith("libggml-cpu-")}) > 3
    assert {"libmtmd.so", "libggml-rpc.so"} <= set(files)
    assert not {"gcc-14", "cmake"} & set(files)


def test_it_downloads_serves_and_stops_and_its_volumes_outlive_it(
    config, container, hub, smol_model, tmp_path
):
    hub.publish("a/b", "smol-Q8_0.gguf", smol_model)
    assert not container.is_healthy()
    mirror = [f"--env=HF_ENDPOINT={os.environ['HF_ENDPOINT']}"]
    first = container.chat_once("-hf", "a/b", "-t", "1", options=mirror)
    assert first["choices"][0]["message"]["content"].strip()
    assert not container.is_healthy()
    assert list(tmp_path.glob("models/hub/models--a--b/snapshots/*/smol-Q8_0.gguf"))

    successor = Container(config, tmp_path)
    try:
        usage = successor.chat_once("-hf", "a/b", "-t", "1", "--offline")["usage"]
    finally:
        buildah("rm", successor.name)
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0.9 * usage["prompt_tokens"]
