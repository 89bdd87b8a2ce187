"""The log-probabilities of a prompt's own tokens, against one batch of bare llama.cpp."""

import random

import pytest

from slotwise.core.events import PromptToken, Token
from tests.support.engine import Cold, Rig, job, text

rng = random.Random(0)


@pytest.fixture(params=["dense_model", "hybrid_model", "swa_model"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_every_token_but_the_first_is_scored_even_if_it_is_cached(model, max_tokens):
    prompt = text(rng, 300)
    jobs = [job(prompt[:n], max_tokens, logprobs=0, prompt_logprobs=3) for n in (300, 70, 2, 1)]
    with Rig(model) as rig, Cold(model) as cold:
        rig.run(job(prompt))
        for made, outcome in zip(jobs, rig.together(jobs), strict=True):
            cold.check(made, outcome)
            kinds = [type(it) for it in outcome.events if type(it) in (PromptToken, Token)]
            assert kinds == [PromptToken] * (len(made.prompt.tokens) - 1) + [Token] * max_tokens
            assert outcome.cached == 0


def test_a_scored_prompt_is_cached_for_others(dense_model):
    with Rig(dense_model) as rig:
        rig.run(job(prompt := text(rng, 100), 0, prompt_logprobs=0))
        assert rig.run(job(prompt)).cached == 99


@pytest.mark.parametrize("cache_ram", [0, 8])
def test_a_preempted_prompt_reports_each_token_once(model, cache_ram):
    """With no RAM tier, it computes its first tokens again."""
    settings = {"ctx_size": 512, "batch_size": 8, "cache_ram": cache_ram, "spec_type": ("none",)}
    made = job(text(rng, 420), 0, prompt_logprobs=0)
    with Rig(model, **settings) as rig, Cold(model) as cold:
        stream = rig.submit(job(text(rng, 70), 200))
        while not rig.outcomes[stream].tokens:
            rig.step()
        outcome = rig.run(made)
        assert rig.stats.preemptions_total and outcome.end
        cold.check(made, outcome)
