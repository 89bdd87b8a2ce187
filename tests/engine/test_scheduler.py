"""The scheduler and the real prefix cache, without a model: a cell here is just its token."""

from collections import defaultdict
from itertools import count

import numpy as np

from slotwise.cache.pool import KvPool
from slotwise.cache.prefix_cache import PrefixCache
from slotwise.cache.store import OffloadStore
from slotwise.cache.tree import PrefixTree
from slotwise.core.messages import Prompt
from slotwise.core.sampling import Options
from slotwise.core.settings import Settings
from slotwise.engine.batching import BatchLimits
from slotwise.engine.messages import Job
from slotwise.engine.request import Request, Status
from slotwise.engine.scheduler import Output, Scheduler


class ListMemory:
    def __init__(self, stateful):
        self.stateful, self.held = stateful, defaultdict(list)

    def clear(self, seq_id):
        self.held[seq_id] = []

    def share(self, source, seq_id, length):
        self.held[seq_id] = self.held[source][:length]

    def cells(self, seq_id, start, end):
        return (np.array([start, *self.held[seq_id][start:end]], np.int32).view(np.uint8),)

    def cells_size(self, seq_id, start, end):
        return 4 * (1 + end - start)

    def add_cells(self, seq_id, blob, start, end):
        first, *tokens = blob[0].view(np.int32).tolist()
        self.held[seq_id] += tokens[start - first : end - first]

    def state(self, seq_id):
        return (np.array([len(self.held[seq_id])], np.int32).view(np.uint8),)

    def state_size(self, seq_id):
        return 4

    def set_state(self, seq_id, blob):
        assert blob[0].view(np.int32)[0] == len(self.held[seq_id])

    def is_empty(self, seq_id):
        return not self.held[seq_id]


class Bench:
    """Plays the runner: every reply is zeros, and every draft is right."""

    def __init__(self, slots=2, capacity=4096, stateful=False, idle_is_slow=False, **settings):
        self.memory, self._ids = ListMemory(stateful), count(1)
        self.store = OffloadStore(PrefixTree("model"), 2**24, None, 0)
        pool = KvPool(slots + 1, capacity)
        self.cache = PrefixCache(self.memory, pool, self.store, 128, idle_is_slow)
        limits = BatchLimits(batch=512, ubatch=512, outputs=16, recurrent=stateful)
        self.scheduler = Scheduler(self.cache, Settings(**settings), slots, limits, lambda _: 0.01)

    def add(self, prompt, max_tokens=4, **options):
        prompt = prompt if isinstance(prompt, Prompt) else Prompt(list(prompt))
        job = Job(prompt, options=Options(max_tokens=max_tokens, **options))
        self.scheduler.add(request := Request(next(self._ids), job, self.cache.capacity))
        return request

    def step(self, drafts=None, blocked=()):
        """Returns the plan: for each batch, each request's id, position and number of tokens."""
        scheduler = self.scheduler
        scheduler.admit()
        scheduler.load()
        batches = scheduler.schedule(drafts or {}, blocked)
        for batch in batches:
            scheduler.update(batch, [self._compute(each) for each in batch])
        for request in [each for each in scheduler.running if each.is_done]:
            scheduler.finish(request)
        self.cache.write_back()
        self.cache.check_integrity()
        return [
            [(it.request.id, it.item.position, len(it.item.tokens)) for it in b] for b in batches
        ]

    def drain(self):
        plans = []
        while self.scheduler.running or self.scheduler.waiting:
            plans.append(self.step())
        return plans

    def _compute(self, scheduled):
        request, item = scheduled.request, scheduled.item
        assert self.memory.held[item.seq_id] == request.tokens[: item.position].tolist()
        self.memory.held[item.seq_id] += item.tokens
        is_over = len(request.tokens) + item.outputs >= request.max_length
        return Output(len(item.tokens), [0] * item.outputs, is_over)


def test_a_request_goes_through_its_statuses():
    bench = Bench()
    request = bench.add([1] * 100, 2)
    assert request.status is Status.WAITING
    assert bench.scheduler.admit() == [request]
    assert request.status is Status.LOADING
    assert bench.step() == [[(1, 0, 100)]]
    assert request.status is Status.RUNNING
    assert bench.step() == [[(1, 100, 1)]]
    assert request.status is Status.FINISHED


def test_a_shared_prefix_is_computed_once_and_gets_a_checkpoint():
    bench = Bench(stateful=True, ctx_checkpoints=1)
    for last in (2, 3):
        bench.add([1] * 200 + [last] * 10, 1)
    assert bench.step() == [[(1, 0, 200)]]
    assert bench.step() == [[(1, 200, 10), (2, 200, 10)]]


def test_a_stateful_prompt_stops_at_its_checkpoints_and_an_edit_resumes_from_one():
    def prompt(question):
        return Prompt([1] * 100 + [question] * 53, ((0, "system"), (100, "user")), 150)

    bench = Bench(stateful=True)
    bench.add(prompt(2), 1)
    assert bench.drain() == [[[(1, 0, 100)]], [[(1, 100, 50)]], [[(1, 150, 3)]]]
    bench.add(prompt(3), 1)
    assert bench.step() == [[(2, 100, 50)]]


def test_a_full_pool_costs_the_drafts_and_then_preempts_the_youngest():
    bench = Bench(capacity=256)
    old, young = bench.add([1] * 100, 100), bench.add([2] * 100, 100)
    while young.n_generated < 26:
        bench.step()
    assert bench.step({old: [0] * 7}) == [[(1, 125, 1), (2, 125, 1)]]
    while young.status is Status.RUNNING:
        bench.step()
    assert (old.status, young.status) == (Status.RUNNING, Status.PREEMPTED)
    computed = sum(size for plan in bench.drain() for batch in plan for *_, size in batch)
    assert (old.n_generated, young.n_generated, computed) == (100, 100, 2 * 71 - 1)


def test_a_conversation_returns_to_its_slot_and_id_slot_waits_for_its_own():
    bench = Bench(slots=3)
    first = [bench.add([token] * 50) for token in (1, 2, 3)]
    bench.drain()
    again, pinned = bench.add([2] * 60), bench.add([4] * 50, id_slot=first[1].slot)
    bench.step()
    assert (again.slot, pinned.status) == (first[1].slot, Status.WAITING)


def test_without_continuous_batching_newcomers_wait_for_the_streams():
    bench = Bench(cont_batching=False)
    bench.add([1] * 50, 2)
    bench.step()
    bench.add([2] * 50, 1)
    assert bench.drain() == [[[(1, 50, 1)]], [[(2, 0, 50)]]]
