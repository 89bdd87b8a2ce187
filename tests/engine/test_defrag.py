"""A pool in which idle cells slow attention down, as on Vulkan."""

import random

import pytest

from slotwise.cache import defrag
from tests.support.engine import Rig, job, text

rng = random.Random(3)


@pytest.fixture(autouse=True)
def without_row_lists(monkeypatch):
    monkeypatch.setenv("LLAMA_KV_ROWS_DISABLE", "1")
    monkeypatch.setattr(defrag, "LONG_PROMPT", 500)


def go_on(rig, history, length=20):
    history += text(rng, length)
    outcome = rig.run(job(history, 4))
    history += outcome.tokens
    return outcome


def reloaded(rig):
    return rig.stats.reused_tokens_total.get("ram", 0)


def test_agents_that_take_turns_stay_in_the_pool(hybrid_model):
    with Rig(hybrid_model) as rig:
        histories = [text(rng, 400) for _ in range(3)]
        cached = [go_on(rig, history).cached for _ in range(4) for history in histories]
        assert min(cached[3:]) > 400 and reloaded(rig) == 0


def test_a_long_prompt_gets_the_pool_to_itself(hybrid_model):
    with Rig(hybrid_model) as rig:
        go_on(rig, first := text(rng, 600))
        go_on(rig, second := text(rng, 600))
        assert rig.stats.pool_used_tokens < len(second)
        assert go_on(rig, first).cached == reloaded(rig) > 600


def test_a_chat_behind_an_abandoned_one_moves_down_once(hybrid_model):
    with Rig(hybrid_model) as rig:
        go_on(rig, text(rng, 1200))
        (abandoned,) = (seq for seq in rig.cache._pool.sequences if seq.n_computed)
        go_on(rig, chat := text(rng, 300))
        abandoned.last_used -= defrag.TURN
        go_on(rig, chat)
        once = go_on(rig, chat).cached
        go_on(rig, chat)
        assert reloaded(rig) == once > 300 and rig.stats.pool_used_tokens < len(chat)


@pytest.mark.parametrize(
    "settings",
    [{"cache_ram": 1}, {"cache_ram": 0, "cache_disk": 1}, {"cache_idle_slots": False}],
    ids=str,
)
def test_a_prompt_without_a_copy_stays(hybrid_model, tmp_path, settings):
    with Rig(hybrid_model, cache_dir=tmp_path, **settings) as rig:
        go_on(rig, first := text(rng, 1200))
        go_on(rig, text(rng, 600))
        assert go_on(rig, first).cached > 1200 and reloaded(rig) == 0
