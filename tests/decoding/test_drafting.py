"""The lookup and the draft policy, on made-up machines."""

import pytest

from slotwise.cache.tokens import pack
from slotwise.decoding.costs import CostModel
from slotwise.decoding.ngram import NgramLookup
from slotwise.decoding.speculation import DraftPolicy


def following(prompt, reply):
    lookup = NgramLookup(tokens := pack(prompt))
    for token in reply:
        tokens.append(token)
        lookup.catch_up()
    return lookup


def test_a_lookup_prefers_the_longer_match_and_goes_round_loops():
    long = list(range(1, 9))
    assert following([*long, 50, 51, 6, 7, 8, 60, 0], long).draft(2) == [50, 51]
    assert following([9], [1, 2, 3, 1, 2, 3]).draft(7) == [1, 2, 3, 1, 2, 3, 1]
    assert following([1, 2, 3], [4, 5, 6]).length == 0


def test_a_collision_of_hashes_is_no_match():
    assert following([1, 2, 3 + 2**14, 7], [1, 2, 3]).length == 0


def test_a_lookup_learns_how_often_it_is_right():
    misleading = [token for i in range(10, 40) for token in (1, 2, 3, i)]
    assert following([0], [*misleading, 1, 2, 3]).chance(0) < 0.1
    assert following(range(100), range(60)).chance(0) > 0.97


def measured(seconds):
    costs = CostModel()
    for width in [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256] * 4:
        costs.observe(width, seconds(width))
    return costs


def gpu(width):
    """Bound by memory up to 16 tokens, and by arithmetic from there."""
    return 0.010 * max(1, width / 16)


def trained(accepted, seconds=gpu):
    policy = DraftPolicy(measured(seconds), depth=3, recurrent=True, rollback=3)
    for _ in range(100):
        policy.drafted(1, 3, 0.003)
        policy.verified(3, accepted)
    return policy


def test_costs_follow_a_machine_that_slows_down():
    costs = measured(gpu)
    for _ in range(100):
        costs.observe(1, 3 * gpu(1))
    assert costs(64) == pytest.approx(3 * gpu(64), rel=0.1)


def test_a_width_that_was_once_slow_is_tried_again():
    costs = measured(gpu)
    for _ in range(20):
        costs.observe(1, gpu(1))
        costs.observe(256, 20 * gpu(256))  # deep in a long prompt
    for _ in range(20):
        costs.observe(1, gpu(1))
        costs.observe(128, gpu(128))
    assert costs(256) == pytest.approx(gpu(256), rel=0.1)


def test_a_good_head_drafts_until_the_batch_is_wide():
    assert trained(accepted=3).depth(1) == 3
    assert trained(accepted=1).depth(1) == 1
    assert trained(accepted=3).depth(32) == 0


def test_a_useless_head_is_only_tried_now_and_then():
    policy = trained(accepted=0)
    assert 0 < sum(policy.depth(1) for _ in range(2000)) < 10


def test_a_lookups_length_follows_its_chances():
    def length(chance, seconds=gpu, recurrent=False):
        policy = DraftPolicy(measured(seconds), depth=0, recurrent=recurrent, rollback=0)
        return policy.length(lambda _: chance, 48, requests=1, depth=0, width=1)

    assert length(0.99) >= 31
    assert length(0.99) > length(0.6) > length(0.6, recurrent=True) - 1
    assert length(0.99, seconds=lambda width: 0.01 * width) == 0
