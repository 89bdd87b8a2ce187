"""Finding a model's projector, and planning for it."""

import json
import re
from contextlib import closing

import pytest

from slotwise.backend import library, sizes
from slotwise.backend.projector import Projector
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from slotwise.models.folder import find_models
from slotwise.models.header import read_header
from slotwise.models.plan import report, search
from slotwise.models.plan.estimate import Estimator
from slotwise.models.plan.machine import Machine, imagined_gpus
from slotwise.models.plan.projector import projector_memory
from slotwise.models.resolve import located
from tests.support.command import slotwise
from tests.support.engine import Rig
from tests.support.random_projectors import write_gemma_projector, write_qwen_projector

GIB = 2**30
MACHINE = Machine(imagined_gpus([8 * GIB, 8 * GIB]), 64 * GIB, 64 * GIB)


def planned(model, machine=MACHINE, **given):
    with Estimator(settings := Settings(**given), model, machine) as estimator:
        return search.fitted(settings, estimator)


def test_the_hub_s_projector_is_planned_for_and_comes_with_the_model(hub, dense_model, projector):
    hub.publish("a/b", "m-Q8_0.gguf", dense_model)
    hub.publish("a/b", "mmproj-F16.gguf", projector)
    done = slotwise("plan", "-hf", "a/b:Q8_0", "--vram", "8G", "--json")
    remote, local = json.loads(done.stdout), planned(dense_model, mmproj=projector)
    assert remote["memory"]["projector"] == {"GPU0": local.projector.total(), "RAM": 0}
    assert remote["total"]["GPU0"] == sum(part["GPU0"] for part in remote["memory"].values())

    hub.requests.clear()
    assert located(Settings(hf_repo="a/b", mmproj_auto=False))[0].projector is None
    assert "mmproj-F16.gguf" not in hub.downloads
    fetched = located(Settings(hf_repo="a/b"))[0].projector
    assert fetched.read_bytes() == projector.read_bytes()
    assert located(Settings(hf_repo="a/b", offline=True))[0].projector == fetched


@pytest.mark.parametrize("flash_attn", ["auto", "off"])
@pytest.mark.parametrize("write", [write_qwen_projector, write_gemma_projector])
def test_the_estimate_is_near_what_libmtmd_allocates(write, flash_attn, dense_model, tmp_path):
    """Its warm-up reserves for the largest image only under a low --image-max-tokens."""
    path = write(tmp_path / "mmproj.gguf", width=256, ff=1024, heads=4, layers=2)
    settings = Settings(device="none", flash_attn=flash_attn, image_max_tokens=1024, threads=1)
    with (
        Rig(dense_model) as rig,
        library.listening() as log,
        closing(Projector(path, rig.loaded.context, settings, "")),
    ):
        weights = float(re.search(r"model size: +([\d.]+) MiB", "".join(log.lines))[1]) * 2**20
    real = weights + sizes.buffers(log, "compute")["CPU"]
    assert 0.95 < projector_memory(read_header(path), settings, MACHINE)["RAM"] / real < 1.25


@pytest.mark.parametrize(
    ("given", "place"),
    [
        ({}, "GPU0"),
        ({"device": "GPU1"}, "GPU1"),
        ({"device": "GPU0", "mmproj_device": "GPU1"}, "GPU1"),
        ({"device": "none"}, "RAM"),
        ({"mmproj_offload": False}, "RAM"),
    ],
)
def test_it_is_counted_where_it_lies(dense_model, projector, given, place):
    row = report.report(Settings(mmproj=projector, **given), dense_model, MACHINE).memory[
        "projector"
    ]
    assert [where for where, size in row.items() if size] == [place]


def test_layers_make_way_for_it(hybrid_model, projector):
    machine = Machine(imagined_gpus([3 * GIB // 2] * 2), 64 * GIB, 64 * GIB)
    plain, seeing = (
        planned(hybrid_model, machine, mmproj=it, image_max_tokens=16384).settings.tensor_split
        for it in (None, projector)
    )
    assert seeing[0] < plain[0]


def test_a_refusal_names_it(dense_model, projector):
    """Without flash attention, an image's scores grow with the square of its size."""
    given = {"device": "GPU0", "mmproj_device": "GPU1", "flash_attn": "off"}
    usage = planned(dense_model, mmproj=projector, image_max_tokens=16384, **given)
    assert re.search(r"in GPU1, .* the projector takes 32\.\d+ GiB", report.refusal(usage, None))


def test_a_subfolder_s_projector_belongs_to_its_model(tmp_path):
    (folder := tmp_path / "seeing").mkdir()
    for name in "mmproj-F16.gguf", "weights.gguf":
        (folder / name).touch()
    files = find_models(tmp_path)["seeing"]
    assert (files.model, files.projector) == (folder / "weights.gguf", folder / "mmproj-F16.gguf")


def test_wrong_paths_are_named(dense_model, tmp_path):
    with pytest.raises(StartupError, match=r"--mmproj: .*dense\.gguf is not a projector"):
        located(Settings(model=dense_model, mmproj=dense_model))
    with pytest.raises(StartupError, match=r"--media-path: .*gone is not a folder"):
        located(Settings(model=dense_model, media_path=tmp_path / "gone"))
