import math

import numpy as np
import pytest

from slotwise.backend.sampler import Chain
from slotwise.backend.vocabulary import Vocabulary
from slotwise.core.errors import RequestError
from slotwise.core.sampling import Options, Sampling, sampler_order
from slotwise.decoding.sampler import Sampler, best


@pytest.fixture(scope="module")
def vocabulary(llama_source):
    return Vocabulary.load(llama_source / "models" / "ggml-vocab-llama-spm.gguf")


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"temperature": 0},
        {"temperature": 0, "repeat_penalty": 1.3},
        {"top_k": 3, "presence_penalty": 2.0, "frequency_penalty": 0.5},
        {"top_k": 3, "presence_penalty": -4.0},
        {"top_k": 5, "dry_multiplier": 2.0, "dry_allowed_length": 1},
        {"top_k": 0, "typical_p": 0.7},
        {"top_n_sigma": 0.5, "min_p": 0.0},
        {"xtc_probability": 0.5},
        {"samplers": ("top_p", "top_k", "temperature"), "top_p": 0.2},
        {"mirostat": 2},
        {"samplers": ("adaptive_p", "top_k"), "adaptive_target": 0.2, "adaptive_decay": 0.5},
    ],
    ids=str,
)
def test_shortcuts_choose_what_llama_cpp_does_from_the_whole_row(vocabulary, values):
    rng, sampling = np.random.default_rng(0), Sampling(seed=7, **values)
    sampler = Sampler(vocabulary, sampling, Options(), [5, 6, 7], 4096)
    whole = Chain(vocabulary, sampling, 4096)
    for token in (5, 6, 7):
        whole.accept(token)
    favourites = rng.normal(size=vocabulary.size) * 3
    for _ in range(25):
        logits = (favourites + rng.normal(size=vocabulary.size)).astype(np.float32)
        token = whole.choose(np.arange(vocabulary.size), logits)
        assert sampler.choose(logits) == token
        whole.accept(token)
        sampler.accept(token)


@pytest.mark.parametrize(
    "values",
    [
        {"repeat_penalty": 1e-300},
        {"repeat_penalty": 1e-300, "temperature": 0},
        {"temperature": 1e-40},
        {"temperature": 1e-40, "mirostat": 2},
        {"temperature": 1e-40, "samplers": ("temperature", "adaptive_p"), "adaptive_target": 0.2},
        {"frequency_penalty": -3e38},
    ],
    ids=str,
)
def test_values_that_overflow_the_logits_fail_the_reply(vocabulary, values):
    sampling = Sampling(min_p=0, top_p=1, **values)
    sampler = Sampler(vocabulary, sampling, Options(), [5, 5], 64)
    with pytest.raises(RequestError, match="overflow") as refusal:
        sampler.choose(np.linspace(9, 1, vocabulary.size, dtype=np.float32))
    assert refusal.value.status == 400


@pytest.mark.parametrize("target", [0.2, 0.5])
def test_adaptive_p_keeps_the_chosen_probabilities_near_its_target(vocabulary, target):
    sampling = Sampling(seed=7, samplers=sampler_order("kma"), adaptive_target=target)
    sampler, chosen = Sampler(vocabulary, sampling, Options(), [5], 64), []
    logits = np.full(vocabulary.size, -30, np.float32)
    logits[:4] = np.log([0.5, 0.3, 0.15, 0.05])  # plain draws average 0.365
    for _ in range(300):
        sampler.accept(token := sampler.choose(logits))
        chosen.append(math.exp(logits[token]))
    assert np.mean(chosen) == pytest.approx(target, abs=0.04)


def test_the_filter_keeps_the_best_wherever_they_lie():
    for ids in ([0, 2048, 4096, 1], [4996, 4997, 4998, 4999]):  # one column; past the last row
        logits = np.random.default_rng(0).normal(size=5000).astype(np.float32)
        logits[ids] = 9
        assert set(ids) <= set(best(logits, 4).tolist())


@pytest.mark.parametrize("size", [5000, 151_936, 248_320])
@pytest.mark.parametrize("count", [1, 40, 104, 512])
def test_the_filter_keeps_the_best_among_ties_and_bans(size, count):
    rng = np.random.default_rng(0)
    for banned in 0, 0.5, 0.9999:
        logits = (rng.normal(size=size) - np.log(np.arange(1, size + 1))).round().astype(np.float32)
        logits[1:][rng.random(size - 1) < banned] = -math.inf
        allowed = sorted(logits[np.isfinite(logits)])
        assert sorted(logits[best(logits, count)])[-count:] == allowed[-count:]


def test_the_filter_passes_few_when_the_best_are_neighbours():
    logits = np.zeros(248_320, np.float32)
    logits[:100] = np.arange(100, 0, -1)
    assert best(logits, 40).tolist() == list(range(40))


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("at", [100, 31999])
def test_logits_that_are_not_finite_fail_the_reply(vocabulary, temperature, at):
    sampler = Sampler(vocabulary, Sampling(temperature=temperature), Options(), [5], 64)
    logits = np.zeros(vocabulary.size, np.float32)
    logits[at] = math.nan
    with pytest.raises(RequestError, match="not finite"):
        sampler.choose(logits)
    with pytest.raises(RequestError, match="no token is allowed"):
        sampler.choose(np.full(vocabulary.size, -math.inf, np.float32))
