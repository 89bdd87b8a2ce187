"""Models that use one folder, each through a store of its own, share its budget."""

import math
import time
from contextlib import closing

import numpy as np
import pytest

from slotwise.cache import store as module
from slotwise.cache.disk import OVERHEAD, Disk
from slotwise.cache.store import OffloadStore
from slotwise.cache.tokens import pack
from slotwise.cache.tree import PrefixTree

SIZE = 100_000
BUDGET = 10 * (SIZE + OVERHEAD)


@pytest.fixture(autouse=True)
def always_survey(monkeypatch):
    monkeypatch.setattr(module, "_SURVEY", 0)


def open_store(folder, model, ram=math.inf):
    return closing(OffloadStore(PrefixTree(model), ram, Disk(folder, model), BUDGET))


def keep(store, prompts, age=0, flush=True):
    for prompt in prompts:
        used = time.time() - age
        assert store.make_room(SIZE, used)
        store.put(pack([prompt] * 8), "", (np.zeros(SIZE, np.uint8),), used, is_state=False)
        if flush:
            store.flush(time.monotonic() + 60)


def on_disk(folder, model):
    with open_store(folder, model) as store:
        return sorted(block.tokens[0] for block in store.tree.blocks() if block.cells)


@pytest.mark.parametrize(("age", "left"), [(0, [0, 1, 2]), (2 * 86400, [])])
def test_a_busy_model_leaves_another_its_share_while_that_is_in_use(tmp_path, age, left):
    with open_store(tmp_path, "quiet") as quiet:
        keep(quiet, range(3), age)
    with open_store(tmp_path, "busy") as busy:
        keep(busy, range(30))
    assert on_disk(tmp_path, "quiet") == left
    assert on_disk(tmp_path, "busy") == list(range(20 + len(left), 30))


def test_two_that_run_at_once_keep_to_one_budget_and_get_half_each(tmp_path):
    with open_store(tmp_path, "a") as a, open_store(tmp_path, "b") as b:
        keep(a, range(20))
        for prompt in range(20, 40):
            keep(b, [prompt])
            keep(a, [prompt])
            assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= BUDGET
        a.check_integrity()
    assert on_disk(tmp_path, "a") == on_disk(tmp_path, "b") == list(range(35, 40))


def test_what_a_smaller_share_of_ram_cannot_hold_goes_to_disk(tmp_path):
    with open_store(tmp_path, "a", ram=8 * SIZE) as store:
        keep(store, range(6), flush=False)
        store.share_ram(4)
        assert store.ram_bytes <= 2 * SIZE and store.disk_bytes >= 4 * SIZE
        assert len([block for block in store.tree.blocks() if block.cells]) == 6
        store.check_integrity()
