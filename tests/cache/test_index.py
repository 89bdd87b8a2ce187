import random

import numpy as np

from slotwise.cache import checkpoints, tree
from slotwise.cache.pool import KvPool
from slotwise.cache.store import OffloadStore
from slotwise.cache.tokens import common, pack
from slotwise.core.messages import Prompt


def test_a_lookup_visits_its_own_path_however_many_others_there_are(monkeypatch):
    index, system = tree.PrefixTree("model"), list(range(1500))
    for conversation in range(2000):
        index.insert(pack([*system, 9000 + conversation, 1, 2]), "")
    compared = []
    monkeypatch.setattr(tree, "common", lambda a, b: compared.append(1) or common(a, b))
    path = index.find(pack([*system, 9777, 1, 3]), "")
    assert [end for _, end in path] == [1024, 1500, 1502]
    assert len(compared) <= len(path)
    assert index.find(pack(system), "another salt") == []


def test_eviction_takes_the_oldest_conversation_from_its_end():
    store = OffloadStore(tree.PrefixTree("model"), 600, None, 0)

    def keep(first, blocks, used):
        tokens = pack([first] * (blocks * tree.BLOCK_TOKENS))
        for end in range(tree.BLOCK_TOKENS, len(tokens) + 1, tree.BLOCK_TOKENS):
            if store.make_room(100, used):
                store.put(tokens[:end], "", (np.zeros(100, np.uint8),), used, is_state=False)
        return lambda: len(store.tree.find(tokens, ""))

    old, new = keep(1, 4, used=1), keep(2, 4, used=2)
    assert (old(), new()) == (2, 4)
    huge = keep(3, 9, used=3)
    assert (old(), new(), huge(), store.ram_bytes) == (0, 0, 6, 600)


def test_cells_are_counted_once_however_they_are_shared():
    rng, pool = random.Random(0), KvPool(6, 10_000)
    cells = {seq: [] for seq in pool.sequences}
    for _ in range(300):
        seq, source = rng.sample(pool.sequences, 2)
        if rng.random() < 0.5:
            pool.clear(seq)
            pool.fork(source, seq, length := rng.randint(0, source.n_computed))
            cells[seq] = cells[source][:length]
        cells[seq] += [object() for _ in range(rng.randrange(9))]
        seq.n_computed = len(cells[seq])
        pool.lock(seq, pack(), "", 0) if rng.random() < 0.5 else pool.unlock(seq, 0)
        assert pool.used == len({cell for seq in pool.sequences for cell in cells[seq]})
        assert pool.active == len(
            {cell for seq in pool.sequences if seq.locked for cell in cells[seq]}
        )


def test_checkpoints_fall_where_prompts_diverge():
    roles = ["system", "user", *["assistant", "tool"] * 5]
    prompt = Prompt([0] * 6005, tuple((500 * i, role) for i, role in enumerate(roles)), 6000)
    pinned, passing = {500}, {1000, 2500, 5000, 5500, 6000}
    assert checkpoints.choose(prompt, 2048, None) == {at: at in pinned for at in pinned | passing}
    assert set(checkpoints.choose(prompt, 2048, 2)) == {6000, 500}
    assert checkpoints.choose(prompt, 2048, 0) == {}
    assert set(checkpoints.choose(Prompt([0] * 20_000), 2048, None)) == {8192, 16384, 19_996}


def test_routine_checkpoints_thin_out_behind_a_growing_conversation():
    def routine(messages):
        starts = tuple((2048 * i, "tool") for i in range(messages))
        return set(checkpoints.choose(Prompt([0] * 2048 * messages, starts), 2048, None)) & {
            *dict(starts)
        }

    assert len(routine(50)) < 12
    assert all(routine(n + 1) - routine(n) == {2048 * n} for n in range(3, 50))
