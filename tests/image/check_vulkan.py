"""`make test-image TARGET=vulkan`: the Vulkan image, on the software driver that it ships."""

import shutil

import pytest

from tests.image.base import micromamba
from tests.image.container import Container, build

pytestmark = pytest.mark.timeout(1800)  # the driver compiles each pipeline at its first use
# For the reasons, see tests/gpu/check_vulkan.py.
SOFTWARE = ["--env=GGML_VK_VISIBLE_DEVICES=0", "--env=GGML_VK_DISABLE_COOPMAT=1"]


@pytest.fixture(scope="module")
def image():
    return build("vulkan", MICROMAMBA_IMAGE=micromamba())


def test_its_device_says_what_the_cpu_says(image, hybrid_model, tmp_path):
    def answer(device):
        flags = ["-m", "/models/m.gguf", "-c", "512", "-dev", device, "--cache-disk", "0"]
        reply = container.chat_once("Hello", *flags, "--hang-seconds", "600", options=SOFTWARE)
        return reply["choices"][0]["message"]

    with Container(image, tmp_path) as container:
        shutil.copyfile(hybrid_model, tmp_path / "models" / "m.gguf")
        assert answer("Vulkan0") == answer("none")
