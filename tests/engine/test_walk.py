"""Whatever has happened to the cache and the pool, a reply is what a cold server would give.

Set SLOTWISE_WALKS to try more seeds.
"""

import os
import random
from collections import Counter

import pytest

from slotwise.core.events import Finished
from slotwise.core.sampling import Sampling
from tests.support.engine import EXACT, Cold, Rig, chat, job, text
from tests.support.random_models import write_sliding
from tests.support.vision import ColdVision, Gallery

WALKS = {
    "hybrid": ("hybrid_model", {"spec_type": ("draft-mtp", "ngram-simple")}),
    "hybrid, replaying": ("moe_model", {"spec_type": ("draft-simple", "ngram-simple")}),
    "hybrid, adaptive": ("hybrid_model", {"cache_ram": 0}),
    "sliding window": ("swa_model", {"spec_type": ("draft-simple", "ngram-simple")}),
    "windows as large as the pool": ("wide_window_model", {"spec_type": ("ngram-simple",)}),
    "dense": ("dense_model", {"spec_type": ("ngram-simple",)}),
    "dense, evicting eagerly": (
        "dense_model",
        {"flash_attn": "off", "spec_type": ("draft-simple",)},
    ),
    "hybrid, with images": (
        "hybrid_model",
        {"mmproj": "projector", "spec_type": ("draft-mtp", "ngram-simple"), **EXACT},
    ),
    "dense, with images": (
        "dense_model",
        {"mmproj": "projector", "flash_attn": "off", "spec_type": ("draft-simple", "ngram-simple")},
    ),
    "sliding window, with images that are not causal": (
        "swa_model",
        {"mmproj": "gemma_projector", "spec_type": ("ngram-simple",)},
    ),
}
PICTURES = [(1, 128, 96), (2, 128, 96), (3, 320, 256), (4, 96, 480)]  # 12 to 80 cells
# Free tokens between forced runs: short ones, and ones too long for a stream's share of a step.
GRAMMARS = [f'start: (/[a-z]{{4}}/ "{run}")+' for run in ("; 1234: ", "; " + "0123456789" * 7)]


@pytest.fixture
def wide_window_model(tmp_path):
    return write_sliding(tmp_path / "wide.gguf", window=256)


class Walker:
    """Conversations that go on, branch, repeat, are edited and are abandoned."""

    def __init__(self, rng):
        self.rng = rng
        self.systems = [text(rng, length) for length in (20, 90, 150)]
        self.systems.append(self.systems[2][:100] + text(rng, 30))
        self.histories, self.gallery = [], None

    def next_job(self):
        rng = self.rng
        history = list(rng.choice(self.histories[-8:])) if self.histories else []
        if not history or rng.random() < 0.2 or len(chat(*history).tokens) > 260:
            history = [("system", rng.choice(self.systems))]
        elif rng.random() < 0.3:
            del history[rng.randrange(1, len(history)) :]
        if len(history) == 1 or rng.random() < 0.85:
            history.append((rng.choice(["user", "tool"]), self._content()))
        sampling = Sampling(temperature=rng.choice([0, 0, 0.4]), seed=rng.randrange(99))
        options = {"cache_salt": rng.choice("aaaaab"), "cache_prompt": rng.random() < 0.95}
        options["id_slot"] = rng.choice([None] * 9 + [0])
        length = rng.choice([0, 1, 8, 20, 20, 40, 120])
        options["prompt_logprobs"] = rng.choice([None] * 14 + [1])
        grammar = rng.choice([None, None, None, *GRAMMARS])
        # With logprobs, forced tokens come one at a time. Without, only greedy text can be checked.
        if not (grammar and sampling.temperature == 0):
            options["logprobs"] = 0
        prompt = self.gallery.attach(chat(*history)) if self.gallery else chat(*history)
        if prompt.images:
            options["prompt_logprobs"] = None
        return history, job(prompt, length, sampling, grammar, **options)

    def _content(self):
        content = text(self.rng, self.rng.randrange(2, 16)) * 3
        if self.gallery and self.rng.random() < 0.6:
            at = self.rng.choice([0, 0, len(content) // 2, len(content)])
            content[at:at] = self.gallery.tokens(*self.rng.choice(PICTURES))
        return content

    def remember(self, history, reply):
        self.histories.append([*history, ("assistant", [60, 61, 62, *reply[:40]])])


def walk(rig, walker, results):
    rng, running = walker.rng, {}
    for _ in range(12):
        for _ in range(rng.choice([1, 1, 2, 4])):
            history, made = walker.next_job()
            running[rig.submit(made)] = history, made
        for _ in range(rng.choice([1, 3, 25, 60])):
            rig.step()
            rig.cache.check_integrity()
        for id in [id for id in running if rig.outcomes[id].end or rng.random() < 0.04]:
            (history, made), outcome = running.pop(id), rig.outcomes[id]
            rig.core.cancel(id)
            walker.remember(history, outcome.tokens)
            results.append((made, outcome))
    for _ in range(3):  # together they outgrow the pool
        made = job(text(rng, 120), 70, logprobs=0)
        running[rig.submit(made)] = None, made
    rig.settle()
    assert all(rig.outcomes[id].end for id in running)
    results += [(made, rig.outcomes[id]) for id, (_, made) in running.items()]


def check_for_leaks(rig):
    """With every sequence evicted, llama.cpp holds nothing, and the whole pool can be used."""
    assert not any(seq.locked for seq in rig.cache._pool.sequences)
    assert rig.cache.make_room(rig.cache.capacity)
    assert rig.stats.pool_used_tokens == 0
    assert all(rig.loaded.memory.is_empty(id) for id in range(rig.loaded.context.sequences))
    rig.cache.check_integrity()
    filling = job(text(random.Random(0), rig.cache.capacity - 4), 4, cache_prompt=False)
    assert rig.run(filling).end.usage.completion_tokens == 4


def check_against_cold(model, results, projector=None):
    with ColdVision(model, projector) if projector else Cold(model) as cold:
        for made, outcome in results:
            cold.check(made, outcome)
            if outcome.end:
                assert isinstance(outcome.end, Finished)
                assert len(outcome.tokens) == made.options.max_tokens


def test_long_prompts_keep_their_whole_sliding_window(swa_model):
    """Forks leave a window's cells out of order, which several micro-batches cannot bear."""
    rng = random.Random(0)
    system = "system", text(rng, 100)
    prompts = [chat(system, ("user", text(rng, 1500 + rng.randrange(1500)))) for _ in range(9)]
    with Rig(swa_model, ctx_size=4096, spec_type=("none",)) as rig:
        results = [(made := job(prompt, 4, logprobs=0), rig.run(made)) for prompt in prompts]
    check_against_cold(swa_model, results)


@pytest.mark.parametrize("name", WALKS)
@pytest.mark.parametrize("seed", range(int(os.environ.get("SLOTWISE_WALKS", 1))))
def test_results_equal_a_cold_servers(name, seed, request, draft_model, tmp_path):
    fixture, own = WALKS[name]
    model = request.getfixturevalue(fixture)
    settings = {"ctx_size": 512, "parallel": 3, "batch_size": 128, "ubatch_size": 64}
    settings |= {"cache_ram": 1, "cache_disk": 6, "cache_dir": tmp_path, "checkpoint_min_step": 64}
    if "draft-simple" in own.get("spec_type", ()):
        settings["spec_draft_model"] = draft_model
    if projector := own.get("mmproj") and request.getfixturevalue(own["mmproj"]):
        own = own | {"mmproj": projector}
    walker, results, seen = Walker(random.Random(seed)), [], Counter()
    for _ in range(2):
        with Rig(model, **settings | own) as rig:
            walker.gallery = projector and Gallery(rig, walker.gallery)
            walk(rig, walker, results)
            stats = rig.stats
            seen.update(stats.reused_tokens_total)
            seen.update(preemptions=stats.preemptions_total, drafts=sum(stats.draft_accepted_total))
            check_for_leaks(rig)
    seen["forced"] = sum(
        made.options.logprobs is None and len(it.tokens) > 12 for made, it in results
    )
    assert all(seen[what] for what in ("kv", "disk", "preemptions", "drafts", "forced")), seen
    reused = [
        it.started.cached_tokens >= made.prompt.images[0].end
        for made, it in results
        if made.prompt.images and it.started
    ]
    assert not projector or any(reused)
    check_against_cold(model, results, projector)
