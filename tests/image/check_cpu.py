"""`make test-image`: the CPU image."""

import os

import pytest

from tests.image.container import USER_ID, Container, build

STORY = "Tell me of the sea. " * 50


@pytest.fixture(scope="module")
def image():
    return build("cpu")


@pytest.fixture
def container(image, tmp_path):
    with Container(image, tmp_path) as container:
        yield container


def test_its_user_owns_its_volumes_and_nothing_else(container):
    assert set(container.config["Volumes"]) == {"/models", "/cache"}
    assert container.output("id", "-u").split() == [str(USER_ID)]
    owners = container.output("stat", "-c", "%U", "/models", "/cache", "/opt/slotwise")
    assert owners.split() == ["slotwise", "slotwise", "root"]


def test_it_runs_on_any_cpu_and_has_no_compiler(container):
    files = container.output(
        "find", "/opt/slotwise", "/usr/bin", "-xtype", "f", "-printf", "%f\\n"
    ).split()
    assert len({name for name in files if name.startswith("libggml-cpu-")}) > 3
    assert {"libmtmd.so", "libggml-rpc.so"} <= set(files)
    assert not {"gcc-14", "cmake"} & set(files)


def test_it_downloads_serves_and_stops_and_its_volumes_outlive_it(
    image, container, hub, smol_model, tmp_path
):
    hub.publish("a/b", "smol-Q8_0.gguf", smol_model)
    assert not container.is_healthy()
    mirror = [f"--env=HF_ENDPOINT={os.environ['HF_ENDPOINT']}"]
    first = container.chat_once(STORY, "-hf", "a/b", "-t", "1", options=mirror)
    assert first["choices"][0]["message"]["content"].strip()
    assert not container.is_healthy()
    assert list(tmp_path.glob("models/hub/models--a--b/snapshots/*/smol-Q8_0.gguf"))

    with Container(image, tmp_path) as successor:
        usage = successor.chat_once(STORY, "-hf", "a/b", "-t", "1", "--offline")["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0.9 * usage["prompt_tokens"]
