"""How many tokens are computed, for the ways in which agents resend a prompt."""

import logging
import math
import random
from unittest.mock import Mock

import pytest

from slotwise.cache.checkpoints import NEAR
from slotwise.core.events import Progress
from slotwise.core.sampling import Sampling
from slotwise.engine import generator
from tests.support.engine import Cold, Rig, chat, job, text

rng = random.Random(0)
SYSTEM = "system", text(rng, 200)


@pytest.fixture(params=["hybrid_model", "swa_model", "dense_model"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def rig(model):
    with Rig(model) as rig:
        yield rig


def say(role, length=40):
    return role, text(rng, length)


def length(*messages):
    return sum(len(content) for _, content in messages)


def test_requests_that_arrive_together_compute_their_prefix_once(rig, model):
    jobs = [job(chat(SYSTEM, say("user")), logprobs=0) for _ in range(6)]
    outcomes = rig.together(jobs)
    assert [outcome.cached >= 200 for outcome in outcomes] == [False] + [True] * 5
    assert rig.stats.prompt_tokens_total <= 200 + 6 * 43
    with Cold(model) as cold:
        for made, outcome in zip(jobs, outcomes, strict=True):
            cold.check(made, outcome)


def test_a_running_request_shares_its_cells(rig):
    first = rig.submit(job(chat(SYSTEM, say("user")), 500))
    while not rig.outcomes[first].tokens:
        rig.step()
    second = rig.submit(job(chat(SYSTEM, say("user")), 500))
    while not rig.outcomes[second].tokens:
        rig.step()
    assert rig.outcomes[first].end is None
    assert rig.outcomes[second].started.cached_tokens >= 200
    assert rig.stats.pool_used_tokens - rig.stats.generated_tokens_total < 400


def test_a_conversation_goes_on_from_its_reply(rig):
    history = [SYSTEM, say("user")]
    reply = rig.run(job(chat(*history), 30)).tokens
    history += [("assistant", [60, 61, 62, *reply]), say("tool")]
    assert rig.run(job(chat(*history))).cached >= length(*history[:3]) - 1


@pytest.mark.parametrize("edited", [-1, -2])
def test_an_edit_costs_only_what_follows_it(rig, edited):
    history = [SYSTEM, say("user"), say("assistant"), say("tool"), say("assistant"), say("tool")]
    rig.run(job(chat(*history)))
    history[edited] = say(history[edited][0])
    assert rig.run(job(chat(*history))).cached >= length(*history[:edited])


def test_an_edit_after_a_continued_reply_costs_only_itself(rig):
    history = [SYSTEM, say("user")]
    history += [("assistant", [60, 61, 62, *rig.run(job(chat(*history), 60)).tokens])]
    rig.run(job(chat(*history, say("tool"))))
    assert rig.run(job(chat(*history, say("tool")))).cached >= length(*history) - 1


def test_a_prompt_too_large_for_ram_keeps_its_checkpoints(hybrid_model):
    with Rig(hybrid_model, cache_ram=1, ctx_size=4096) as rig:
        history = [SYSTEM, say("user", 1500)]
        rig.run(job(chat(*history)))
        assert rig.run(job(chat(*history, say("assistant"), say("tool")))).cached >= 1700


def test_requests_share_what_one_of_them_loads(dense_model, draft_model):
    with Rig(dense_model, ctx_size=1024, spec_draft_model=draft_model) as rig:
        system = say("system", 600)
        rig.run(job(chat(system, say("user"))))
        rig.run(job(text(rng, 1000), 1))
        rig.run(job(system[1][:30], 1))  # its sequence goes on, with a draft model that is behind
        outcomes = rig.together([job(chat(system, say("user"))) for _ in range(4)])
        assert all(outcome.cached >= 600 for outcome in outcomes)
        assert rig.stats.reused_tokens_total["ram"] <= 602


def test_a_refused_reply_keeps_its_prompt(rig):
    banned = Sampling(logit_bias=tuple((token, -math.inf) for token in range(422)))
    prompt = chat(SYSTEM, say("user"))
    assert rig.run(job(prompt, sampling=banned)).end.status == 400
    assert rig.run(job(prompt)).cached >= 240


def test_dropped_thoughts_cost_only_the_last_turn(rig):
    start = [SYSTEM, say("user", 300)]
    rig.run(job(chat(*start, say("assistant"), say("tool"), say("assistant"), say("tool"))))
    assert rig.run(job(chat(*start, say("assistant"), say("user")))).cached >= length(*start)


def test_a_place_where_prompts_diverged_is_remembered(rig):
    prompts = [chat(("system", SYSTEM[1][:150] + text(rng, 60)), say("user")) for _ in range(3)]
    assert [rig.run(job(prompt)).cached for prompt in prompts][-1] >= 150


def test_the_same_prompt_again_is_nearly_free(rig):
    for prompt in (chat(SYSTEM, say("user")), text(rng, 100)):
        usage = [rig.run(job(prompt)).end.usage for _ in range(2)][-1]
        assert usage.prompt_tokens - usage.cached_tokens < NEAR


def test_a_retry_reuses_what_was_read_before_the_hang_up(model):
    with Rig(model, batch_size=64) as rig:
        prompt = text(rng, 384)
        id = rig.submit(job(prompt))
        rig.step(), rig.step()
        rig.core.cancel(id)
        assert rig.stats.slots[0].job is None
        assert (read := rig.stats.prompt_tokens_total) > 64
        assert rig.run(job(prompt)).cached == read


def test_salts_and_uncached_requests_share_nothing(rig):
    prompt = chat(SYSTEM, say("user"))
    options = [{"cache_prompt": False}, {}, {"cache_salt": "a"}, {"cache_prompt": False}]
    assert [rig.run(job(prompt, **each)).cached for each in options] == [0, 0, 0, 0]
    assert rig.run(job(prompt, cache_salt="a")).cached > 200


def test_conversations_that_leave_the_pool_come_back_from_ram(model):
    with Rig(model, ctx_size=512) as rig, Cold(model) as cold:
        jobs = [job(chat(say("system", 300), say("user")), logprobs=0) for _ in range(3)]
        for made in jobs:
            rig.run(made)
        cold.check(jobs[0], again := rig.run(jobs[0]))
        assert again.cached >= 340
        assert rig.stats.reused_tokens_total["ram"] >= 339


def test_a_prompt_that_nearly_fills_the_pool_comes_back_from_ram(model):
    with Rig(model) as rig, Cold(model) as cold:
        made = job(chat(say("system", 1000), say("user", 900)), logprobs=0)
        rig.run(made)
        for _ in range(2):  # the second resumes where the first diverged
            rig.run(job(made.prompt.tokens[:1700] + text(rng, 300), 1))
        cold.check(made, again := rig.run(made))
        assert again.cached >= 1900


@pytest.mark.parametrize("fixture", ["hybrid_model", "swa_model"])
def test_a_stateful_prompt_waits_for_room_to_load_its_blocks(fixture, request):
    model = request.getfixturevalue(fixture)
    with Rig(model) as rig, Cold(model) as cold:
        made = job(text(rng, 1000), logprobs=0)
        for each in (made, job(text(rng, 1900)), job(made.prompt.tokens[:900] + text(rng, 40))):
            rig.run(each)
        neighbour = rig.submit(job(text(rng, 700), 100))
        while not rig.outcomes[neighbour].tokens:
            rig.step()
        cold.check(made, again := rig.run(made))
        assert again.cached == 996


def test_what_exceeds_the_ram_budget_is_never_copied(hybrid_model, monkeypatch):
    with Rig(hybrid_model, ctx_size=4096, cache_ram=1) as rig:
        copy = rig.loaded.memory.cells

        def watched(*arguments):
            blob = copy(*arguments)
            assert rig.stats.cache_ram_bytes + sum(map(len, blob)) <= 2**20
            return blob

        monkeypatch.setattr(rig.loaded.memory, "cells", watched)
        for size in (200, 1300, 200, 200, 200):
            assert len(rig.run(job(text(rng, size), 2)).tokens) == 2
        assert 0 < rig.stats.cache_ram_bytes <= 2**20


def test_an_agents_old_checkpoints_go_before_the_system_prompts(hybrid_model):
    with Rig(hybrid_model, cache_ram=2) as rig:
        history = [SYSTEM, say("user")]
        for _ in range(14):
            rig.run(job(chat(*history), 1))
            history += [say("assistant", 20), say("tool", 20)]
        assert rig.run(job(chat(SYSTEM, say("user")))).cached == 200


def test_a_full_pool_preempts_requests_and_all_finish(model):
    jobs = [job(text(rng, 100), 90, logprobs=0) for _ in range(4)]
    with Rig(model, ctx_size=512) as rig, Cold(model) as cold:
        for made, outcome in zip(jobs, rig.together(jobs), strict=True):
            assert len(outcome.tokens) == 90
            cold.check(made, outcome)
        assert rig.stats.preemptions_total
        assert rig.stats.prompt_tokens_total == 400


def test_a_large_request_is_not_starved_by_small_ones(dense_model):
    with Rig(dense_model, ctx_size=512, spec_type=("none",)) as rig:
        rig.submit(job(text(rng, 60), 10))
        large = rig.submit(job(text(rng, 480), 1))
        for step in range(200):
            if step % 4 == 0:
                rig.submit(job(text(rng, 60), 10))
            rig.step()
        assert rig.outcomes[large].end


def test_a_sampler_is_built_only_when_its_request_gets_a_slot(dense_model, monkeypatch):
    monkeypatch.setattr(generator, "Sampler", built := Mock(wraps=generator.Sampler))
    with Rig(dense_model, parallel=2) as rig:
        for _ in range(10):
            rig.submit(job(text(rng, 20)))
        rig.step()
        assert built.call_count == 2


def test_progress_is_reported_on_request(dense_model):
    with Rig(dense_model, batch_size=64) as rig:
        events = rig.run(job(text(rng, 192), return_progress=True)).events
    assert [it.processed for it in events if isinstance(it, Progress)] == [0, 64, 128, 192]


def test_a_long_miss_is_explained(dense_model, caplog):
    with Rig(dense_model) as rig, caplog.at_level(logging.INFO, "slotwise"):
        rig.run(job(chat(SYSTEM, say("user"))))
        rig.run(job(chat(SYSTEM, say("user", 1100))))
    assert "in message 1 (user)" in caplog.text


def test_a_prompt_that_waited_for_a_smaller_context_is_told_to_compact(dense_model):
    with Rig(dense_model, ctx_size=256) as rig:
        end = rig.run(job([65] * 300)).end
    assert end.status == 400 and end.message.startswith("prompt is too long: 300 tokens > 256")


def test_what_a_failed_computation_read_or_wrote_is_never_used_again(rig, monkeypatch):
    rig.run(job(chat(SYSTEM, say("user"))))
    context, prompt = rig.loaded.context, chat(SYSTEM, say("user"))
    with monkeypatch.context() as faulty:
        faulty.setattr(context, "collect", lambda real=context.collect, **_: real() * math.nan)
        assert rig.run(job(prompt)).end.status == 500
    assert rig.run(job(prompt)).cached == 0
