"""The plan beside a real llama-server's buffers, for models of real sizes that have no weights."""

import re
from collections import Counter

import pytest

from benchmarks.server import Server as Rival
from slotwise.cli.parse import parse
from slotwise.core.settings import Settings
from slotwise.models.plan import search
from slotwise.models.plan.estimate import Estimator
from slotwise.models.plan.extras import extras
from slotwise.models.plan.machine import Machine, imagined_gpus
from tests.support.random_models import QWEN_SHAPES, write_hollow

MIB, GIB = 2**20, 2**30
FLAGS = ["-c", "32768", "-t", "1", "--no-warmup", "--no-repack"]


def theirs(binary, model, flags):
    """MiB of all its buffers but the weights and the outputs, which are in RAM on any machine."""
    rival = Rival([binary, "-m", model, *flags, "--fit", "off", "-v"], {}, model.parent)
    rival.start()
    rival.stop()
    total = 0.0
    for context in rival.log.read_text(errors="replace").split("constructing llama_context")[1:]:
        sizes = dict(re.findall(r" (KV|RS|compute) buffer size = +([\d.]+) MiB", context))
        total += sum(map(float, sizes.values()))
    return total


@pytest.mark.parametrize("size", QWEN_SHAPES)
@pytest.mark.parametrize("flags", ["-np 1", "-np 1 --spec-type draft-mtp", ""])
def test_all_beyond_llama_servers_memory_is_accounted_for(llama_server, tmp_path, size, flags):
    model, words = write_hollow(tmp_path / "model.gguf", size), [*FLAGS, *flags.split()]
    settings = parse(Settings, words, {}).settings
    machine = Machine(imagined_gpus([80 * GIB]), 64 * GIB, 64 * GIB)
    with Estimator(settings, model, machine) as estimator:
        usage = search.fitted(settings, estimator)
        beyond = Counter({it.buys: it.size / MIB for it in extras(settings, usage, estimator)})
        bare = estimator.measure(settings.model_copy(update={"spec_type": ("none",)}))
    # A head that llama-server is not asked for, it does not load.
    weights = (usage if "draft-mtp" in flags else bare).parts["weights"]["GPU0"]
    ours, real = (usage.on_gpus - weights) / MIB, theirs(llama_server, model, words)
    print(f"\n{size} {flags or 'defaults'}: llama-server {real:.0f} MiB, slotwise {ours:.0f} MiB")
    for buys, mebibytes in beyond.items():
        print(f"{mebibytes:8.0f}  {buys}")
    assert ours - beyond.total() == pytest.approx(real, rel=0.02)
