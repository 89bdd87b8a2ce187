import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from slotwise.core.cores import fast_cores, physical_cores, place_threads
from slotwise.core.settings import Settings
from tests.support.server import Server


def test_efficiency_cores_get_no_thread(tmp_path):
    """An i9-13900K: eight cores with two threads each, and sixteen slow ones."""
    for cpu in range(32):
        (folder := tmp_path / f"system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        siblings = f"{cpu & ~1}-{cpu | 1}" if cpu < 16 else str(cpu)
        (folder / "thread_siblings_list").write_text(f"{siblings}\n")
    assert fast_cores(set(range(32)), tmp_path) == 24
    (tmp_path / "cpu_core").mkdir()
    (tmp_path / "cpu_core/cpus").write_text("0-13,14,15\n")
    assert fast_cores(set(range(32)), tmp_path) == 8
    assert fast_cores({0, 1, 2, 20}, tmp_path) == 2
    assert fast_cores({20, 21, 22}, tmp_path) == 3


def test_a_mask_and_a_range_add_up():
    assert Settings(cpu_mask="0x105", cpu_range="4-5").cpus == {0, 2, 4, 5, 8}
    assert Settings(cpu_range="-1").cpus == {0, 1}
    for bad in {"cpu_mask": "0xG"}, {"cpu_range": "3"}, {"cpu_range": "7-2"}:
        with pytest.raises(ValueError, match="expected"):
            Settings(**bad)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="threads cannot be placed")
def test_a_mask_lowers_a_thread_count_that_was_asked_for_before(request):
    def threads_on_one_cpu():
        place_threads({max(os.sched_getaffinity(0))}, 0)
        return Settings().n_threads

    request.addfinalizer(physical_cores.cache_clear)
    physical_cores()
    with ThreadPoolExecutor(1) as thread:  # so that this one stays where it is
        assert thread.submit(threads_on_one_cpu).result() == 1


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="threads cannot be placed")
def test_the_worker_alone_is_placed(dense_model):
    cpu = max(os.sched_getaffinity(0))
    with Server(dense_model, "-C", hex(1 << cpu), "--prio", -1, "--poll", 2) as server:
        web = psutil.Process(server.process.pid)
        (worker,) = (it for it in web.children() if "slotwise.engine.worker" in it.cmdline())
        assert (worker.cpu_affinity(), worker.nice()) == ([cpu], max(5, web.nice()))
        assert worker.environ()["GOMP_SPINCOUNT"] == str(2 * 2**17)
        assert set(web.cpu_affinity()) == os.sched_getaffinity(0)
