import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.decoding.costs import CostModel
from slotwise.engine.batching import SMALL, Batcher, BatchLimits, Demand, split, token_budget

LIMITS = BatchLimits(batch=2048, ubatch=512, outputs=52, recurrent=False)


def demand(id, n_tokens, generated=0, n_draft=0, scoring=False):
    return Demand(id, n_tokens, n_tokens, generated > 0, n_draft, scoring)


def gpu(tokens):
    return 0.01 + tokens / 6000


def cpu(tokens):
    return 0.01 + tokens / 300


def experts_over_the_bus(tokens):
    return 0.03 if tokens < 32 else 0.3 + tokens / 3000


def shape(batches):
    return [[(request.id, count) for request, count in batch] for batch in batches]


def test_a_prompt_alone_gets_whole_batches():
    assert shape(split([demand(1, 9728)], LIMITS, gpu, False)) == [[(1, 2048)]]
    assert shape(split([demand(1, 9728)], LIMITS, cpu, False)) == [[(1, 512)]]


def test_a_pipeline_that_drains_gets_many_micro_batches_unless_others_stream():
    def two_cards(tokens):
        return 0.03 + tokens / 1200

    draining = LIMITS._replace(batch=4096, drains=True)
    assert token_budget(LIMITS, two_cards, paced=False) == 1024
    assert token_budget(draining, two_cards, paced=False) == 4096
    assert token_budget(draining, two_cards, True) == token_budget(LIMITS, two_cards, True)


def test_chunks_beside_a_stream_follow_the_measured_time():
    assert token_budget(LIMITS, gpu, paced=True) == 512
    assert token_budget(LIMITS, cpu, paced=True) == 64
    assert token_budget(LIMITS, experts_over_the_bus, paced=True) == 512
    assert token_budget(LIMITS, lambda tokens: tokens / 10, paced=True) == 16


def experts_on_the_cpu(tokens):
    return np.interp(tokens, [1, 16, 32, 512, 2048], [0.034, 0.3, 0.98, 1.64, 1.93])


def test_a_large_micro_batch_is_used_only_where_it_is_faster_and_short_or_much_faster():
    def best_at_512(tokens):
        return np.interp(tokens, [1, 512, 2048], [0.01, 0.05, 0.23])

    limits = LIMITS._replace(ubatch=2048)
    machines = gpu, cpu, best_at_512, experts_on_the_cpu
    assert [token_budget(limits, it, paced=True) for it in machines] == [1024, 64, 512, 2048]
    assert [token_budget(limits, it, paced=False) for it in machines] == [2048, 512, 512, 2048]


def test_a_fast_time_from_a_shallow_prompt_does_not_lengthen_the_chunks_of_a_deep_one():
    assert token_budget(LIMITS, lambda n: cpu(n) * (3 if 64 <= n < 512 else 1), paced=True) <= 64


def test_a_cpu_keeps_its_chunk_size_as_the_prompt_deepens():
    def costs(tokens):
        return 0.003 * tokens * (2 if tokens == SMALL else 1)

    assert token_budget(LIMITS, costs, paced=True) == SMALL


def test_one_slow_pass_does_not_leave_a_prompt_to_the_shortest_chunks():
    def costs(tokens):
        return tokens / 10_000 * (1 if tokens <= 16 else 2)

    assert token_budget(LIMITS, costs, paced=False) == 2048
    assert token_budget(LIMITS, costs, paced=True) == 512


def test_streams_get_several_steps_after_a_chunk_that_must_be_long():
    def served(costs):
        batcher, demands = Batcher(LIMITS, costs), [demand(1, 9728), demand(2, 1, 5)]
        return [[it[0][1] for it in shape(batcher.batches(demands, False))] for _ in range(7)]

    assert served(experts_on_the_cpu) == [[1, 512], *[[1]] * 5, [1, 512]]
    assert served(cpu) == [[1, 64]] * 7


def test_a_long_chunk_that_ran_alone_delays_no_newcomer():
    batcher = Batcher(LIMITS, experts_on_the_cpu)
    batcher.batches([demand(1, 512)], False)
    batches = batcher.batches([demand(1, 1, 1), demand(2, 512)], False)
    assert shape(batches) == [[(1, 1)], [(2, 512)]]


def test_a_reply_gets_going_before_the_long_chunk_that_was_queued_behind_it():
    batcher = Batcher(LIMITS, experts_on_the_cpu)
    batcher.batches([demand(1, 512), demand(2, 9728)], False)
    assert shape(batcher.batches([demand(1, 1, 1), demand(2, 9728)], False)) == [[(1, 1)]]


def test_streams_go_first_and_share_a_pass():
    requests = [demand(1, 9600), demand(2, 1, 5), demand(3, 7, 5)]
    assert shape(split(requests, LIMITS, cpu, False)) == [[(2, 1), (3, 7)], [(1, 64)]]


def cuts(n_tokens, *others, costs, limits=LIMITS):
    while n_tokens:
        yield (count := split([*others, demand(1, n_tokens)], limits, costs, False)[-1][0][1])
        n_tokens -= count


def test_a_prompt_is_cut_so_that_no_pass_is_small_and_the_deep_ones_are_full():
    def passes(n_tokens, *others, costs):
        for count in cuts(n_tokens, *others, costs=costs):
            yield from [512] * (count // 512) + [count % 512] * (count % 512 > 0)

    assert list(passes(220, demand(2, 1, 5), costs=cpu)) == [92, 64, 64]
    assert list(passes(530, costs=gpu)) == [82, 448]
    assert list(passes(1300, costs=gpu)) == [276, 512, 512]
    assert min(min(passes(n_tokens, costs=gpu)) for n_tokens in range(64, 5000, 7)) == 64


@pytest.mark.parametrize(
    ("batch", "ubatch", "n_tokens", "expected"),
    [
        (1000, 512, 2100, [116, 448, 512, 512, 512]),
        (2048, 384, 4000, [160, 1920, 1920]),
        (300, 96, 1005, [45, 288, 288, 288, 96]),
        (64, 64, 200, [8, 64, 64, 64]),
        (100, 32, 200, [96, 96, 8]),
    ],
)
def test_odd_batch_sizes_leave_the_deep_passes_full_too(batch, ubatch, n_tokens, expected):
    limits = LIMITS._replace(batch=batch, ubatch=ubatch)
    assert list(cuts(n_tokens, costs=gpu, limits=limits)) == expected


def test_prompts_share_a_step_unless_one_is_cut():
    requests = [demand(1, 900), demand(2, 300), demand(3, 400), demand(4, 1000)]
    assert shape(split(requests, LIMITS, gpu, False)) == [[(2, 300)], [(3, 400)], [(1, 900)]]
    assert shape(split(requests, LIMITS, gpu, True)) == [[(1, 388)]]


def test_a_short_prompt_passes_a_long_one_which_still_advances():
    requests = [demand(1, 9728), demand(2, 500)]
    assert shape(split(requests, LIMITS, cpu, oldest_first=False)) == [[(2, 500)]]
    assert shape(split(requests, LIMITS, cpu, oldest_first=True)) == [[(1, 512)]]


streams = st.builds(lambda drafted: (1, 1, drafted), st.integers(0, 15))
others = st.tuples(st.integers(0, 3000), st.integers(0, 1), st.just(0))
scored = st.builds(lambda n_tokens: (n_tokens, 0, 0, True), st.integers(1, 40))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(streams | others | scored, max_size=12),
    st.sampled_from([(16, 16), (64, 32), (65, 64), (100, 70), (300, 130), (2048, 512)]),
    st.booleans(),
    st.booleans(),
)
def test_every_batch_is_one_that_llama_cpp_can_take_and_roll_back(specs, sizes, recurrent, oldest):
    limits = BatchLimits(*sizes, outputs=16, recurrent=recurrent)
    requests = [demand(id, *spec) for id, spec in enumerate(specs)]
    batches = split(requests, limits, cpu, oldest)
    served = [request.id for batch in batches for request, _ in batch]
    assert len(served) == len(set(served))
    assert {it.id for it in requests if it.streaming and 0 < it.n_tokens <= SMALL} <= set(served)
    assert bool(batches) == any(request.n_tokens for request in requests)
    for batch in batches:
        lengths = [count + request.n_draft for request, count in batch]
        assert all(0 < count <= request.n_tokens for request, count in batch)
        assert sum(lengths) <= limits.batch
        rows = [count if it.scoring else 1 + it.n_draft for it, count in batch]
        assert sum(rows) <= limits.outputs
        if any(request.n_draft for request, _ in batch):
            assert sum(lengths) <= limits.ubatch
            assert not recurrent or len(set(lengths)) == 1


@pytest.mark.parametrize("n_streams", [1, 4, 16])
@pytest.mark.parametrize(("direct", "conversion"), [(2, 0.012), (1, 0.03), (2, 0.001)])
def test_streams_stay_apart_where_that_is_cheaper_than_converting(n_streams, direct, conversion):
    def seconds(tokens):
        return 0.006 + 0.001 * tokens + conversion * (tokens > direct)

    costs, steps = CostModel(converts=True), []
    costs.observe(32, seconds(32))
    batcher = Batcher(LIMITS._replace(converts=True), costs)
    streams = [demand(id, 1, generated=1) for id in range(n_streams)]
    for _ in range(1000):
        widths = list(map(len, batcher.batches(streams, False)))
        for width in widths:
            costs.observe(width, seconds(width))
        assert sum(widths) == n_streams
        steps.append(sum(map(seconds, widths)))
    best = min(seconds(n_streams), math.ceil(n_streams / direct) * seconds(direct))
    assert np.mean(steps[100:]) < 1.05 * best
