import random

import numpy as np

from slotwise.cache import marks, tree
from slotwise.cache.lanes import Lanes
from slotwise.cache.store import Store
from slotwise.cache.tokens import common, pack
from slotwise.core.messages import Prompt


def test_a_lookup_visits_its_own_path_however_many_others_there_are(monkeypatch):
    index, system = tree.Tree("model"), list(range(1500))
    for conversation in range(2000):
        index.insert(pack([*system, 9000 + conversation, 1, 2]), "")
    compared = []
    monkeypatch.setattr(tree, "common", lambda a, b: compared.append(1) or common(a, b))
    path = index.find(pack([*system, 9777, 1, 3]), "")
    assert [end for _, end in path] == [1024, 1500, 1502]
    assert len(compared) <= len(path)
    assert index.find(pack(system), "another salt") == []


def test_eviction_takes_the_oldest_conversation_from_its_end():
    store = Store(tree.Tree("model"), 600, None, 0)

    def keep(first, chunks, used):
        tokens = pack([first] * (chunks * tree.CHUNK))
        for end in range(tree.CHUNK, len(tokens) + 1, tree.CHUNK):
            if store.make_room(100, used):
                chunk, _ = store.tree.insert(tokens[:end], "")[-1]
                store.put(chunk, end, (np.zeros(100, np.uint8),), used, is_state=False)
        return lambda: len(store.tree.find(tokens, ""))

    old, new = keep(1, 4, used=1), keep(2, 4, used=2)
    assert (old(), new()) == (2, 4)
    huge = keep(3, 9, used=3)
    assert (old(), new(), huge(), store.ram_bytes) == (0, 0, 6, 600)


def test_cells_are_counted_once_however_they_are_shared():
    rng, lanes = random.Random(0), Lanes(6, 10_000)
    cells = {lane: [] for lane in lanes}
    for _ in range(300):
        lane, source = rng.sample(list(lanes), 2)
        if rng.random() < 0.5:
            lanes.clear(lane)
            lanes.fork(source, lane, length := rng.randint(0, source.length))
            cells[lane] = cells[source][:length]
        cells[lane] += [object() for _ in range(rng.randrange(9))]
        lane.length = len(cells[lane])
        lanes.occupy(lane, pack(), "", 0) if rng.random() < 0.5 else lanes.release(lane, 0)
        assert lanes.used == len({cell for lane in lanes for cell in cells[lane]})
        assert lanes.active == len({cell for lane in lanes if lane.busy for cell in cells[lane]})


def test_marks_fall_where_prompts_part():
    roles = ["system", "user", *["assistant", "tool"] * 5]
    prompt = Prompt([0] * 6005, tuple((500 * i, role) for i, role in enumerate(roles)), 6000)
    lasting, passing = {500}, {1000, 2500, 5000, 5500, 6000}
    assert marks.choose(prompt, 2048, None) == {at: at in lasting for at in lasting | passing}
    assert set(marks.choose(prompt, 2048, 2)) == {6000, 500}
    assert marks.choose(prompt, 2048, 0) == {}
    assert set(marks.choose(Prompt([0] * 20_000), 2048, None)) == {8192, 16384, 19_996}


def test_routine_marks_thin_out_behind_a_growing_conversation():
    def routine(messages):
        starts = tuple((2048 * i, "tool") for i in range(messages))
        return set(marks.choose(Prompt([0] * 2048 * messages, starts), 2048, None)) & {
            *dict(starts)
        }

    assert len(routine(50)) < 12
    assert all(routine(n + 1) - routine(n) == {2048 * n} for n in range(3, 50))
