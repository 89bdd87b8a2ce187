"""The lookup, the cost model and the choice of drafts, on made-up machines with a virtual clock."""

import random
from contextlib import contextmanager
from itertools import islice

import numpy as np
import pytest

from slotwise.cache.tokens import pack
from slotwise.decoding import speculation
from slotwise.decoding.costs import CostModel
from slotwise.decoding.draft_policy import DraftPolicy
from slotwise.decoding.ngram import Lookup
from slotwise.decoding.speculation import Draft, DraftLimits, Speculator

END = 99
LUCK = np.random.default_rng(0).random(4000).tolist()


def looked_up(text, count, draft=()):
    return [it.token for it in islice(Lookup({END}).guesses(pack(text), draft), count)]


def test_a_lookup_prefers_the_longer_match_and_goes_round_loops():
    long = list(range(1, 9))
    assert looked_up([*long, 50, 51, 6, 7, 8, 60, 0, *long], 2) == [50, 51]
    assert looked_up([9, 1, 2, 3, 1, 2, 3], 7) == [1, 2, 3, 1, 2, 3, 1]
    assert looked_up([1, 2, 3, 4, 5, 6], 1) == []


def test_a_lookup_counts_continuations_and_stops_at_the_end_of_a_reply():
    assert looked_up([1, 2, 5, 10, 1, 2, 5, 11, 1, 2, 6, 12, 1, 2], 1) == [5]
    assert looked_up([1, 2, 3, END, 4, 1], 9) == [2, 3, END]
    assert looked_up([1, 2, 3, END, 4, 7], 9, draft=[1, 2]) == [3, END]


def test_a_lookup_finds_a_long_match_behind_many_short_ones():
    short = [token for i in range(100, 400) for token in (i, 3, 60)]
    assert looked_up([1, 2, 3, 50, *short, 1, 2, 3], 1) == [50]


def curve(*milliseconds):
    return (
        (np.interp(range(513), [1, 4, 16, 31, 32, 512], milliseconds) / 1000).tolist().__getitem__
    )


MACHINES = {
    "dense": curve(8.6, 9.6, 12, 13.5, 13.6, 53),
    "experts": curve(4.2, 6.9, 14.6, 20.5, 20.9, 70),
    "experts on the CPU": curve(34, 95, 300, 520, 980, 1640),
    "CPU": curve(10, 30, 110, 210, 215, 3400),
}
gpu = MACHINES["experts"]


def measured(seconds):
    costs = CostModel()
    for width in [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512] * 4:
        costs.observe(width, seconds(width))
    return costs


def test_costs_neither_drift_nor_blame_a_width_for_the_change_to_it():
    costs, rng, last = measured(gpu), random.Random(0), None
    for step in range(30_000):
        width = 8 if step % 50 == 0 else 1
        costs.observe(width, (gpu(width) + 0.004 * (width != last)) * rng.uniform(1, 1.05))
        last = width
    assert [costs(it) / gpu(it) for it in (1, 8, 512)] == pytest.approx([1, 1, 1], abs=0.07)
    assert costs.switch == pytest.approx(0.004, rel=0.1)


def test_costs_stay_within_what_was_measured():
    costs, rng = CostModel(), random.Random(0)
    for _ in range(2000):
        costs.observe(rng.choice([1, 1, 1, 2, 7, 64, 2048]), rng.choice([0, 1e-4, 0.01, 300]))
        assert all(0 < costs(width) <= 300 * width for width in (1, 64, 2048))
        assert 0 <= costs.checkpoint(0) <= 2048


def test_costs_follow_a_machine_that_slows_down():
    costs = measured(gpu)
    for width in [1, 64] * 5:
        costs.observe(width, 3 * gpu(width))
    assert costs(64) == pytest.approx(3 * gpu(64), rel=0.1)


def test_a_bad_start_does_not_make_wider_passes_look_free():
    costs = CostModel()
    for width, seconds in [(1, 0.014), (4, 0.17), (4, 0.2), *[(8, 0.08)] * 7]:
        costs.observe(width, seconds)
    assert costs(4) == pytest.approx(0.042, abs=0.001)
    for _ in range(5):
        costs.observe(4, 0.17)
    assert costs(4) == 0.17


def test_a_timing_from_warm_up_does_not_make_deep_drafts_look_cheap():
    costs = CostModel()
    for width, seconds in [(32, 0.09), (256, 0.8), (4, 0.055), (14, 0.13)]:
        costs.observe(width, seconds)
    assert costs(14) == 0.13 < costs(32)


def test_a_width_that_was_once_slow_is_tried_again():
    costs = measured(gpu)
    for _ in range(7):
        costs.observe(8, 1.4 * gpu(8))
    assert costs(8) > 1.2 * gpu(8)
    for width in [4, 16] * 1000:
        costs.observe(width, gpu(width))
    assert costs(8) == pytest.approx(gpu(8), rel=0.1)


@pytest.mark.parametrize(("size", "tokens"), [(0, [0, 0, 292, 0]), (63 * 2**20, [127, 96, 296, 1])])
def test_a_checkpoints_price_is_known_in_tokens(size, tokens):
    prices = [measured(seconds).checkpoint(size) for seconds in MACHINES.values()]
    assert prices == pytest.approx(tokens, abs=3)


def test_a_lookups_length_follows_its_chances():
    def length(chance, seconds=MACHINES["dense"], rollback=None):
        return DraftPolicy(measured(seconds), 0, 64, rollback).lengths([[chance] * 48], [1])[0] - 1

    assert length(0.99) >= 31
    assert length(0.99) > length(0.6) >= length(0.6, rollback=0)
    assert length(0.9, gpu) > length(0.9, gpu, rollback=0)
    assert length(0.99, seconds=lambda width: 0.01 * width) == 0


def test_recurrent_streams_share_one_length_unless_one_is_far_ahead():
    policy, good, poor = DraftPolicy(measured(gpu), 0, 64, rollback=3), [0.9] * 3, [0.5]
    assert policy.lengths([good, good, poor, [1.0] * 4], [1, 1, 1, 5]) == [4, 4, 4, 4]
    assert policy.lengths([good, [0.999] * 63], [1, 1]) == [4, 64]


def writing(rng, copied, length):
    """A prompt of 1,000 tokens and a reply. So large a share of its passages are the prompt's."""
    text = rng.choices(range(100, 3000), k=1000)
    while len(text) < 1000 + length:
        at, size = rng.randrange(900), rng.randrange(5, 100)
        text += (
            text[at : at + size] if rng.random() < copied else rng.sample(range(100, 3000), size)
        )
    return text


class Stream:
    max_length = 10**6

    def __init__(self, seq_id, text):
        self.seq_id, self.text, self.tokens, self.n_computed = seq_id, text, pack(text[:1000]), 999

    @property
    def n_uncomputed(self):
        return len(self.tokens) - self.n_computed


class Machine:
    """Plays the clock, the runner of a hybrid, and an MTP head that is right so often."""

    name, switch, copy = "head", 0.003, 0.001

    def __init__(self, seconds, accuracy, depth, adaptive=False, lookup=0):
        self.seconds, self.accuracy, self.depth, self.now = seconds, accuracy, depth, 0.0
        self.costs, self.shape = CostModel(), None
        policy, limits = DraftPolicy(self.costs, depth, 64, depth), DraftLimits(adaptive, lookup)
        self.speculator = Speculator(Lookup({END}), self if depth else None, policy, limits)

    def perf_counter(self):
        return self.now

    @contextmanager
    def drafting(self, weighed):
        yield self._guess

    def _guess(self, inputs):
        self.now += 0.15 * self.seconds(1)
        guesses = []
        for id, (position, _) in inputs.items():
            right = LUCK[position + 300 * id] < self.accuracy
            guesses.append((self.streams[id].text[position + 1] if right else 0, 0.8))
        return guesses

    def tokens_a_second(self, n_streams, copied, length):
        rng, started = random.Random(length), self.now
        self.streams = [Stream(id, writing(rng, copied, length + 100)) for id in range(n_streams)]
        while all(len(it.tokens) < 1000 + length for it in self.streams):  # so none is missing
            drafts, passes = {}, {}
            if self.speculator.takes_turn():
                drafts = self.speculator.propose(self.streams, lambda _: True)
            for stream in self.streams:
                draft = drafts.get(stream, Draft())
                size = stream.n_uncomputed - draft.deferred + len(draft.tokens)
                passes.setdefault(size, []).append((stream, draft))
            for size, items in passes.items():
                self._run(size, items, rng)
        return sum(len(it.tokens) - 1000 for it in self.streams) / (self.now - started)

    def _run(self, size, items, rng):
        width, shape = size * len(items), (size, len(items))
        seconds = self.seconds(width) + self.switch * (shape != self.shape)
        self.now, self.shape = self.now + seconds, shape
        self.costs.observe(width, seconds * rng.uniform(1, 1.05), shape)
        for stream, each in items:
            draft, deferred = each.tokens, each.deferred
            truth = stream.text[len(stream.tokens) :][:64]
            misses = [i for i, token in enumerate(draft) if token != truth[i]]
            if guarded := draft and size > self.depth + 1:
                self.costs.observe_copy(self.copy)
                self.now += self.copy * (2 if misses else 1)
            right = min(misses, default=len(draft))
            if not (guarded and misses):
                stream.n_computed = len(stream.tokens) - deferred + right
            stream.tokens.extend([] if deferred else truth[: right + 1])


@pytest.mark.parametrize("seconds", MACHINES.values(), ids=MACHINES)
@pytest.mark.parametrize("n_streams", [1, 4])
@pytest.mark.parametrize(("accuracy", "copied"), [(0.85, 0), (0.05, 0), (0.6, 0.6), (None, 0.9)])
def test_auto_is_as_fast_as_the_best_fixed_choice(
    seconds, n_streams, accuracy, copied, monkeypatch
):
    def speed(**choice):
        machine = Machine(seconds, accuracy, **choice)
        monkeypatch.setattr(speculation, "time", machine)
        machine.tokens_a_second(n_streams, copied, 200)  # in which it learns
        return machine.tokens_a_second(n_streams, copied, 500)

    depths = [0, 1, 2, 3] if accuracy else [0]
    fixed = [speed(depth=depth) for depth in depths]
    fixed += [speed(depth=depths[-1], lookup=63)] if copied else []
    assert speed(depth=depths[-1], lookup=63, adaptive=True) >= 0.97 * max(fixed)
