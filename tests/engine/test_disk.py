"""The disk tier saves work, and whatever happens to its folder costs nothing but that work."""

import errno
import math
import os
import random
import shutil
import threading
import time
import weakref

import pytest

from slotwise.cache import records, store
from slotwise.cache.disk import EXPIRY
from slotwise.core.errors import RequestError
from slotwise.engine.generator import TokenGenerator
from tests.support.engine import Cold, Rig, chat, job, text
from tests.support.random_models import write_hybrid

rng = random.Random(0)
JOB = job(chat(("system", text(rng, 100)), ("user", text(rng, 60))), logprobs=0)


@pytest.fixture
def start(hybrid_model, tmp_path):
    def start(model=hybrid_model, **settings):
        return Rig(model, **{"cache_disk": 64, "cache_dir": tmp_path / "cache"} | settings)

    return start


@pytest.fixture
def files(start, tmp_path):
    with start() as rig:
        rig.run(JOB)
    return sorted((tmp_path / "cache").iterdir())


@pytest.fixture
def reused(start, hybrid_model):
    """Ask again, check the answer, and say how much of the prompt was cached."""

    def ask(model=hybrid_model, **settings):
        with start(model, **settings) as rig, Cold(model) as cold:
            cold.check(JOB, outcome := rig.run(JOB))
            assert len(outcome.tokens) == 12
            return outcome.cached

    return ask


def test_a_restart_keeps_prompts_in_private_files(files, reused):
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}
    assert files[0].parent.stat().st_mode & 0o777 == 0o700
    assert reused(ctx_size=1024, parallel=2) == 160


@pytest.mark.parametrize("cure", ["GGML_VK_DISABLE_COOPMAT", "SLOTWISE_BACKEND_PATH"])
def test_another_backend_computes_its_own_cells(files, reused, monkeypatch, tmp_path, cure):
    (tmp_path / "libggml-other.so").write_bytes(b"another build")
    monkeypatch.setenv(cure, str(tmp_path))
    assert reused() == 0


def test_nothing_is_written_until_it_has_to_be(start, tmp_path):
    with start() as rig:
        rig.run(JOB)
        assert not list((tmp_path / "cache").iterdir())
        for _ in rig.cache.save_slowly():  # as after a long time idle
            rig.settle()
        assert list((tmp_path / "cache").iterdir())


def flip(position):
    def damage(data):
        at = int(position * (len(data) - 1))
        return data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :]

    return damage


DAMAGE = {
    "first byte": flip(0),
    "label": flip(0.001),
    "middle": flip(0.5),
    "cut": lambda data: data[: len(data) // 2],
    "emptied": lambda _: b"",
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", ["cells", "state"])
def test_a_damaged_file_is_computed_again_and_replaced(files, reused, damage, kind):
    for path in (path for path in files if kind in path.name):
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert reused() == 0
    assert reused() >= 100


def test_a_file_under_anothers_name_is_not_believed(files, reused):
    first, *others = [path for path in files if "state" in path.name]
    for path in others:
        shutil.copy(first, path)
    assert reused() <= 160


def test_other_weights_or_settings_do_not_read_it(files, reused, tmp_path):
    assert reused(write_hybrid(tmp_path / "other.gguf", seed=1)) == 0
    assert reused(cache_type_k="f32") == 0
    assert reused(spec_type=("none",)) == 0
    assert reused() == 160


def test_files_expire_and_other_files_are_left_alone(files, start, reused):
    (notes := files[0].with_name("notes.txt")).write_text("mine")
    for path in (*files, notes):
        os.utime(path, (time.time() - EXPIRY - 1,) * 2)
    with start():
        pass
    assert list(notes.parent.iterdir()) == [notes]


def test_a_prompt_that_is_used_from_ram_does_not_expire(start, tmp_path, reused):
    with start() as rig:
        rig.run(JOB)
        for _ in rig.cache.save_slowly():
            rig.settle()
        for path in (tmp_path / "cache").iterdir():
            os.utime(path, (time.time() - EXPIRY - 1,) * 2)
        rig.run(JOB)
    assert reused() == 160


def test_the_budget_holds_and_the_newest_stay(start, tmp_path):
    jobs = [job(text(rng, 200), 1) for _ in range(12)]
    with start(cache_disk=2, cache_ram=1, ctx_size=512) as rig:
        for made in jobs:
            rig.run(made)
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "cache").iterdir()) <= 2 * 2**20
    with start(cache_disk=2) as rig:
        assert rig.run(jobs[-1]).cached > 190
        assert rig.run(jobs[0]).cached < 5


def test_a_long_prompt_pushes_others_to_disk_and_not_out(start):
    jobs = [job(text(rng, 300), 1) for _ in range(6)]
    with start(cache_ram=4, ctx_size=3072, parallel=1) as rig:
        for made in [*jobs, job(text(rng, 3000), 1)]:
            rig.run(made)
        assert all(rig.run(made).cached > 290 for made in jobs)


@pytest.fixture
def slow_disk(monkeypatch):
    """Returns an event that, once cleared, holds up every write."""
    write, working = records.write, threading.Event()

    def slow(*arguments):
        time.sleep(0.01)
        working.wait()
        write(*arguments)

    working.set()
    monkeypatch.setattr(records, "write", slow)
    return working


def test_agents_lose_nothing_while_ram_waits_for_the_disk(start, slow_disk, monkeypatch):
    monkeypatch.setattr(store, "_LONGEST_WAIT", 60)
    histories = [[("system", text(rng, 60)), ("user", text(rng, 60))] for _ in range(6)]
    with start(cache_ram=1, parallel=3) as rig:
        for turn in range(3):
            outcomes = rig.together([job(chat(*history), 1) for history in histories])
            assert min(outcome.cached for outcome in outcomes) >= (40 + 80 * turn) * bool(turn)
            for history in histories:
                history += ("assistant", text(rng, 40)), ("tool", text(rng, 40))


def test_agents_that_return_together_are_read_within_the_budget(start, monkeypatch):
    jobs = [job(chat(("user", text(rng, 120))), 1) for _ in range(6)]
    with start() as rig:
        rig.together(jobs)
    read, blobs, peaks = records.read, [], []

    def watched(file):
        label, blob = read(file)
        blobs.extend(map(weakref.ref, blob))
        peaks.append(sum(len(part) for ref in blobs if (part := ref()) is not None))
        return label, blob

    monkeypatch.setattr(records, "read", watched)
    with start(cache_ram=1, parallel=6) as rig:
        ids = [rig.submit(made) for made in jobs]
        while rig.core.is_busy:
            rig.step()
            time.sleep(0.02)  # steps are slower than the disk
        assert [rig.outcomes[id].cached for id in ids] == [120] * 6
    assert max(peaks) <= 2**20 / 4


def test_a_failed_computation_takes_its_files_with_it(files, start, reused, monkeypatch):
    with start() as rig:
        context = rig.loaded.context
        monkeypatch.setattr(context, "collect", lambda real=context.collect, **_: real() * math.nan)
        assert rig.run(JOB).end.status == 500
    assert reused() == 0


def test_a_reply_that_is_only_unavailable_leaves_its_files(files, start, reused, monkeypatch):
    def unavailable(*_):
        raise RequestError("try again", status=503)

    with start() as rig, monkeypatch.context() as patch:
        patch.setattr(TokenGenerator, "generate", unavailable)
        assert rig.run(JOB).end.status == 503
    assert reused() == 160


def test_a_disk_that_hangs_holds_up_no_request(start, slow_disk, monkeypatch):
    monkeypatch.setattr(store, "_LONGEST_WAIT", 0.05)
    with start(cache_ram=1) as rig:
        slow_disk.clear()
        ids = [rig.submit(job(chat(("user", text(rng, 300))), 1)) for _ in range(8)]
        while rig.core.is_busy:
            rig.step()
        slow_disk.set()
        assert [len(rig.outcomes[id].tokens) for id in ids] == [1] * 8


def test_two_servers_share_a_folder(start, reused, tmp_path):
    with start(cache_ram=0) as one, start(cache_ram=0, batch_size=32) as other:
        assert one.run(JOB).tokens == other.run(JOB).tokens
    assert reused() == 160


def test_a_folder_removed_under_a_server_fails_no_request(files, start, hybrid_model):
    with start() as rig, Cold(hybrid_model) as cold:
        shutil.rmtree(files[0].parent)
        cold.check(JOB, outcome := rig.run(JOB))
        assert (outcome.cached, len(outcome.tokens)) == (0, 12)


def test_a_full_disk_fails_no_request(start, tmp_path, monkeypatch, caplog):
    def full(file, *_):
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(records, "write", full)
    with start(cache_ram=0) as rig:
        assert rig.run(JOB).tokens == rig.run(JOB).tokens
        assert len(list(rig.cache.save_slowly())) < 20
        assert rig.stats.cache_disk_bytes == 0
    assert caplog.text.count("No space left") == 1
    assert not list((tmp_path / "cache").iterdir())
