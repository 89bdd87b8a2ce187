"""The scheduler and the real prefix cache, without a model: a cell here is just its token."""

import math
from collections import defaultdict
from concurrent.futures import Future
from itertools import count

import numpy as np
import pytest

from slotwise.cache import defrag, offload, prefix_cache
from slotwise.cache.pool import KvPool
from slotwise.cache.prefix_cache import PrefixCache
from slotwise.cache.store import OffloadStore
from slotwise.cache.tokens import pack
from slotwise.cache.tree import PrefixTree
from slotwise.core.messages import Prompt
from slotwise.core.sampling import Options
from slotwise.core.settings import Settings
from slotwise.decoding.costs import CostModel
from slotwise.decoding.speculation import Draft
from slotwise.engine.batching import BatchLimits
from slotwise.engine.messages import Job
from slotwise.engine.request import Request, Status
from slotwise.engine.scheduler import Output, Scheduler


class ListMemory:
    buffers_ready = True

    def __init__(self, stateful):
        self.stateful, self.held = stateful, defaultdict(list)

    def assign(self, seq_id, tokens):
        pass

    def clear(self, seq_id):
        self.held[seq_id] = []

    def share(self, source, seq_id, length):
        self.held[seq_id] = self.held[source][:length]

    def truncate(self, seq_id, length):
        del self.held[seq_id][length:]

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

    def has_buffers(self):
        return self.buffers_ready

    def is_empty(self, seq_id):
        return not self.held[seq_id]


class Bench:
    """Plays the runner: every reply is zeros, and every draft is right."""

    def __init__(self, slots=2, capacity=4096, stateful=False, defragments=False, **settings):
        self.memory, self._ids = ListMemory(stateful), count(1)
        self.agents = set()  # the requests whose replies end in a tool call
        self.store = OffloadStore(PrefixTree("model"), 2**24, None, 0)
        pool = KvPool(slots + 1, capacity)
        self.cache = PrefixCache(self.memory, pool, self.store, 128, defragments)
        limits = BatchLimits(batch=512, ubatch=512, outputs=16, recurrent=stateful)
        self.costs = CostModel()
        self.set_pass_time(0.01)
        self.scheduler = Scheduler(self.cache, Settings(**settings), slots, limits, self.costs)

    def set_pass_time(self, seconds):
        for width in [1, 64, 512] * 7:
            self.costs.observe(width, seconds)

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
            scheduler.finish(request, returns=request in self.agents)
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
        has_stopped = len(request.tokens) + item.outputs >= request.max_length
        return Output(len(item.tokens), [0] * item.outputs, has_stopped)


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
    assert bench.step({old: Draft([0] * 7)}) == [[(1, 125, 1), (2, 125, 1)]]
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


def test_a_long_queue_for_one_slot_hides_nobody_from_the_others():
    bench = Bench()
    for _ in range(100):
        bench.add([1] * 10, id_slot=0)
    assert bench.add([2] * 10) in bench.scheduler.admit()


def test_a_prompt_is_read_while_its_grammar_compiles():
    bench = Bench()
    request = bench.add([1] * 100)
    assert [bench.step(blocked=[request]) for _ in range(2)] == [[[(1, 0, 99)]], []]
    assert bench.step() == [[(1, 99, 1)]]


def away_for_a_tool(bench, monkeypatch, prompt):
    monkeypatch.setattr(prefix_cache, "TOOL_SECONDS", 1000)
    monkeypatch.setattr("slotwise.engine.scheduler._PATIENCE", 1000)
    bench.agents.add(agent := bench.add(prompt, 1))
    bench.drain()
    return agent


def test_an_agent_that_runs_a_tool_is_neither_copied_nor_evicted_for_a_newcomer(monkeypatch):
    bench = Bench(slots=1, capacity=1024)
    away_for_a_tool(bench, monkeypatch, [1] * 600)
    newcomer = bench.add([2] * 600, 1)
    assert (bench.step(), bench.store.ram_bytes) == ([], 0)
    back = bench.add([1] * 600 + [0, 3], 1)
    assert bench.step() == [[(back.id, 600, 2)]]
    assert (bench.drain()[0][0][0][0], back.reused) == (newcomer.id, {"kv": 600})


@pytest.mark.parametrize("why", ["it fits", "the tool is slow", "it has waited long"])
def test_a_newcomer_does_not_wait_for_an_agent_if(monkeypatch, why):
    bench = Bench(slots=1, capacity=1024)
    agent = away_for_a_tool(bench, monkeypatch, [1] * 600)
    newcomer = bench.add([2] * (100 if why == "it fits" else 600), 1)
    if why == "the tool is slow":
        agent.sequence.expected_until -= 1000
    elif why == "it has waited long":
        newcomer.arrived -= 1000
    assert bench.scheduler.admit() == [newcomer]


def test_while_others_run_only_the_next_to_be_evicted_is_copied():
    bench = Bench(slots=3)
    stream, first = bench.add([1] * 10, 100), bench.add([2] * 256, 1)
    while stream.n_generated < 10:
        bench.step()
    assert bench.store.ram_bytes == 0  # a newcomer would find an empty sequence
    later = [bench.add([token] * 256, 1) for token in (3, 4)]
    while stream.n_generated < 30:
        bench.step()
    stored = [bool(bench.store.tree.find(each.tokens, "")) for each in (first, *later)]
    assert stored == [True, False, False]


def offloaded(bench, prompt):
    """Run a prompt and push it out of the pool. Returns its path in the store."""
    request = bench.add(prompt, 1)
    bench.drain()
    bench.cache.make_room(bench.cache.capacity)
    return bench.store.tree.find(request.tokens, "")


def slow_disk(bench, monkeypatch):
    """Returns the reads that were asked for. None ends until the test says so."""
    reads = []

    def fetch(entry):
        reads.append((entry, future := Future()))
        return future

    monkeypatch.setattr(bench.store, "fetch", fetch)
    return reads


def test_streams_go_on_while_the_disk_reads_ahead(monkeypatch):
    monkeypatch.setattr("slotwise.engine.scheduler.PACED", math.inf)  # a wait would never end
    bench = Bench()
    offloaded(bench, [1] * 1024)
    stream, reads = bench.add([2] * 10, 100), slow_disk(bench, monkeypatch)
    loader = bench.add([1] * 1025, 1)
    for _ in range(5):
        bench.step()
    assert (stream.n_generated, loader.status, len(reads)) == (5, Status.LOADING, 3)
    for entry, future in reads:  # the list grows
        future.set_result(entry.blob)
        bench.step()
    assert (loader.status, loader.reused["ram"]) == (Status.FINISHED, 1024)


def test_an_eviction_during_a_load_is_a_miss_and_spares_the_other_blocks(monkeypatch, caplog):
    bench = Bench()
    path, reads = offloaded(bench, [1] * 512), slow_disk(bench, monkeypatch)
    bench.add([1] * 513, 1)
    bench.step()
    (first, read), (second, lost) = reads[:2]
    read.set_result(first.blob)
    bench.store.drop(second)
    lost.set_exception(FileNotFoundError())
    assert bench.step() == [[(2, 128, 385)]]
    assert all(block.cells for block, _ in path[2:]) and not caplog.text


def test_an_idle_sequence_leaves_in_pieces_while_others_run(monkeypatch):
    monkeypatch.setattr(offload, "_EVICTING", 0)  # so that each piece is one block
    monkeypatch.setattr(defrag, "LONG_PROMPT", 100)
    bench = Bench(slots=3, defragments=True)
    long = bench.add([2] * 2048, 1)
    while long.status is not Status.FINISHED:
        bench.step()
    stream, _ = bench.add([1] * 10, 100), bench.add([3] * 100, 100)
    while long.sequence.n_computed and stream.n_generated < 30:
        before = bench.store.ram_bytes
        bench.step()
        assert bench.store.ram_bytes - before <= 2 * bench.memory.cells_size(0, 0, 128)
    assert stream.n_generated < 30
    assert bench.cache.match(long.tokens, "", 2048).length == 2048


def test_copying_a_sequence_visits_each_of_its_blocks_a_few_times(monkeypatch):
    bench, visits = Bench(capacity=2**15), []
    find = bench.store.tree.find

    def counted(*arguments):
        visits.extend(path := find(*arguments))
        return path

    monkeypatch.setattr(bench.store.tree, "find", counted)
    assert len(offloaded(bench, [1] * 128 * 200)) == 200
    assert len(visits) < 5 * 200


@pytest.mark.parametrize(
    ("seconds", "cuts"), [(0.01, {600, 700, 800, 900, 1000}), (1.0, {600, 1000})]
)
def test_where_a_pass_is_dear_only_checkpoints_that_pay_for_it_are_taken(seconds, cuts):
    bench = Bench(stateful=True)
    bench.set_pass_time(seconds)
    messages = [(0, "system"), (600, "user"), (700, "assistant"), (800, "tool"), (900, "tool")]
    tokens = list(range(1, 1006))
    request = bench.add(Prompt(tokens, messages=messages, reply_at=1000))
    bench.drain()
    assert set(bench.cache.checkpoints_of(request.tokens, "")) == cuts


def test_an_agent_whose_history_only_grows_gets_few_checkpoints_and_can_still_edit():
    bench = Bench(stateful=True, capacity=32768)
    bench.costs.checkpoint = lambda size: 100
    tokens, messages, taken = list(range(1, 1001)), [(0, "user")], set()
    for _ in range(20):
        prompt = Prompt([*tokens, 7, 7, 7], messages=list(messages), reply_at=len(tokens))
        request = bench.add(prompt, max_tokens=40)
        bench.drain()
        taken |= set(bench.cache.checkpoints_of(request.tokens, ""))
        messages += [(len(tokens), "assistant"), (len(request.tokens), "tool")]
        tokens = [*request.tokens, *range(1, 401)]
    assert len(taken) == 5
    for start, _ in messages[1:]:
        edited = pack([*tokens[: start + 1], 9999])
        assert start - bench.cache.match(edited, "", start).length < 16 * 100 + 443


def test_a_shared_prefix_that_saves_less_than_its_checkpoint_costs_is_not_waited_for():
    bench = Bench(stateful=True, ctx_checkpoints=0)
    bench.costs.checkpoint = lambda size: 1000
    for last in (2, 3):
        bench.add([1] * 200 + [last] * 10, 1)
    assert bench.step() == [[(1, 0, 210)], [(2, 0, 210)]]


def test_a_copy_that_can_wait_does_not_hold_up_a_stream_for_its_buffer():
    bench = Bench(slots=2)
    bench.memory.buffers_ready = False
    stream = bench.add([9] * 20, 100)
    for first in (1, 2):
        bench.add([first] * 200, 1)
    for _ in range(10):
        bench.step()
    assert (bench.scheduler.running, bench.store.ram_bytes) == ([stream], 0)
    bench.memory.buffers_ready = True
    bench.step()
    assert bench.store.ram_bytes > 0


@pytest.mark.parametrize("stateful", [False, True])
def test_a_side_request_replaces_the_one_before_and_not_the_agent(stateful):
    def run(*tokens):
        request = bench.add(Prompt(list(tokens), ((0, "system"), (50, "user"))), 1)
        bench.drain()
        return request.reused

    bench = Bench(slots=1, stateful=stateful)
    first, history = [1] * 50 + [2] * 30, [5] * 500
    run(*first)
    run(*history)
    assert run(*[1] * 50, *[3] * 30) == {"kv": 50}
    assert run(*history, 0, 6) == {"kv": 500}
    assert run(*first, 0, 7) == {"kv": 50, "ram": 30}
