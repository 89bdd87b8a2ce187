"""RPC workers, which are the one kind of GPU that every machine has, and real allocations.

llama.cpp never forgets a device, and aborts once its worker is gone. So whatever uses one runs
in a process of its own: `python -m tests.support.devices FLAGS` prints `allocation` as JSON.
"""

import json
import os
import re
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

from slotwise.backend import devices, library
from slotwise.backend.context import BatchItem, Context
from slotwise.backend.memory import Memory
from slotwise.backend.model import Model
from slotwise.cli.parse import parse
from slotwise.core.settings import Settings
from slotwise.models import drafters
from slotwise.models.layout import draft_settings, layout, speculation
from slotwise.models.plan.estimate import Estimator
from slotwise.models.plan.machine import Machine

ROOT = Path(__file__).parents[2]
BUFFERS = {"weights": "model", "KV cache": "KV", "recurrent state": "RS", "compute": "compute"}


class RpcWorker:
    def __init__(self, *flags, port=0):
        command = [sys.executable, "-m", "slotwise", "rpc-worker", "-t", 1, "-d", "CPU", "-p", port]
        self.process = subprocess.Popen(
            [*map(str, [*command, *flags])], stderr=subprocess.PIPE, text=True
        )
        self.log = self.process.stderr.readline() + self.process.stderr.readline()
        self.endpoint, self.port = re.search(r"lending CPU on (\S+:(\d+))", self.log).group(1, 2)

    def close(self):
        self.process.kill()
        self.process.wait()
        self.process.stderr.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def closed_port():
    """Bound and never listening, so that no other program can be there."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    return holder


def snapshots(context):
    """Buffers and their MiB, which llama.cpp allocates at each sequence's first snapshot."""
    memory = Memory(context)
    with library.listening() as log:
        for id in range(memory.scratch):
            context.decode([BatchItem(id, 0, [1])])
            memory.snapshot(id, on_device=True)
    return re.findall(r"allocated '(\S+)' buffer ([\d.]+) MiB", "".join(log.lines))


def allocation(*words):
    """Bytes by purpose and place: as planned, and as llama.cpp then really allocates them."""
    settings = parse(Settings, ["--no-mmap", "-t", "1", *map(str, words)], {}).settings
    with Estimator(settings, settings.model, Machine.here(settings)) as estimator:
        planned = estimator.measure(settings).parts
    drafts = speculation(settings, drafters.find(settings, settings.model).drafter)
    mtp = drafts.builtin_head
    names = {gpu.buffer: gpu.name for gpu in devices.choose(settings)}
    real = {purpose: Counter() for purpose in planned}

    def count(log, **renamed):
        for purpose, word in BUFFERS.items():
            for buffer, size in re.findall(
                rf"(\S+) +{word} buffer size = +([\d.]+)", "".join(log.lines)
            ):
                real[renamed.get(word, purpose)][names.get(buffer, "RAM")] += float(size) * 2**20

    with Model(settings.model, settings, load_mtp=mtp) as model:
        count(model.transcript)
        shapes = layout(settings, drafts, settings.ctx_size, model.is_recurrent or model.n_swa)
        for shape, head in [(shapes.main, False), *[(shapes.draft, True)] * mtp]:
            own = draft_settings(settings, drafts.drafter) if head else settings
            with Context(model, own, shape, head) as context:
                count(context.transcript, KV="MTP context" if head else "KV cache")
                log = "".join(context.transcript.lines)
                for buffer, size in re.findall(r"(\S+) MoE cache size = +([\d.]+)", log):
                    real["expert cache"][names[buffer]] += float(size) * 2**20
                if not head and "draft snapshots" in planned:
                    for buffer, size in snapshots(context):
                        real["draft snapshots"][names.get(buffer, "RAM")] += float(size) * 2**20
                real["compute"]["RAM"] += context.outputs * model.vocabulary.size * 4
    return {"planned": planned, "real": real}


def allocation_apart(*words, env=None):
    command = [sys.executable, "-m", __name__, *map(str, words)]
    env = os.environ | (env or {})
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def assert_as_planned(found):
    """Within 5% for every purpose in every place. The log rounds to a hundredth of a MiB."""
    for purpose, real in found["real"].items():
        planned = found["planned"][purpose]
        for where in {*real, *planned}:
            error = abs(planned.get(where, 0) - real.get(where, 0))
            assert error <= 0.05 * real.get(where, 0) + 2**20 / 100, (purpose, planned, real)


if __name__ == "__main__":
    print(json.dumps(allocation(*sys.argv[1:])))
