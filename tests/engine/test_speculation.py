"""Drafts change how many passes a reply takes, and nothing else."""

import random

import gguf
import numpy as np
import pytest

from slotwise.backend.context import BatchItem, Context, ContextShape
from slotwise.backend.model import Model
from slotwise.core.errors import StartupError
from slotwise.core.sampling import Sampling
from slotwise.core.settings import Settings
from tests.support.engine import EXACT, Rig, chat, job, text
from tests.support.random_models import write_dense, write_hybrid

rng = random.Random(0)
SYSTEM = "system", text(rng, 60)
SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(temperature=0, repeat_penalty=1.05),
    Sampling(temperature=0.3, seed=1),
    Sampling(temperature=0.5, seed=2, presence_penalty=0.1, top_k=0),
]
JOBS = [job(chat(SYSTEM, ("user", text(rng, 8) * 3)), 48, each) for each in SAMPLINGS]


@pytest.fixture(scope="module", params=[{}, {"experts": 8, "ff": 64}], ids=["dense", "experts"])
def repetitive(request, tmp_path_factory):
    """A hybrid, prompts made of its own sayings, and its replies when alone and not drafting."""
    path = tmp_path_factory.mktemp("model") / "hybrid.gguf"
    with Rig(write_hybrid(path, bigram=4.5, **request.param), spec_type=("none",), **EXACT) as rig:
        sayings = [token for outcome in rig.together(JOBS) for token in outcome.tokens]
        jobs = [job(chat(("system", sayings), ("user", text(rng, 20))), 48, it) for it in SAMPLINGS]
        return path, jobs, [rig.run(uncached(made)).tokens for made in jobs]


def uncached(made):
    return job(made.prompt, made.options.max_tokens, made.sampling, cache_prompt=False)


@pytest.mark.parametrize("drafter", ["draft-mtp", "ngram-mod", "draft-simple", "auto"])
def test_replies_are_the_same_with_each_drafter(repetitive, drafter, draft_model):
    model, jobs, plain = repetitive
    draft = {"spec_draft_model": draft_model} if drafter == "draft-simple" else {}
    with Rig(model, spec_type=(drafter,), **draft, **EXACT) as rig:
        for _ in range(2):  # cold, then from the cache
            outcomes = rig.together(jobs)
            assert [outcome.tokens for outcome in outcomes] == plain
        assert all(outcome.cached for outcome in outcomes)
        assert 0 < sum(rig.stats.draft_accepted_total) < rig.stats.draft_tokens_total


def test_a_hybrid_can_be_the_draft_model(hybrid_model, tmp_path):
    twin = write_hybrid(tmp_path / "twin.gguf")
    settings = {"spec_type": ("draft-simple",), "spec_draft_model": twin, "spec_draft_n_max": 5}
    with Rig(hybrid_model, **settings, **EXACT) as rig:
        for _ in range(2):
            usage = rig.run(JOBS[0]).end.usage
            assert usage.draft_accepted == usage.draft_tokens > 30


def test_draft_limits_take_effect(hybrid_model):
    def lengths(**limits):
        with Rig(hybrid_model, spec_type=("draft-mtp",), **limits) as rig:
            rig.run(JOBS[0])
            return rig.stats.drafts_total, rig.stats.draft_tokens_total

    drafts, tokens = lengths(spec_draft_n_max=1)
    assert drafts == tokens > 0
    drafts, tokens = lengths(spec_draft_p_min=0.6)
    assert 0 < drafts <= tokens < 2.5 * drafts
    drafts, tokens = lengths(spec_draft_p_min=0.6, spec_draft_n_min=3)
    assert tokens == 3 * drafts


def test_what_cannot_draft_is_refused(hybrid_model, dense_model, tmp_path):
    with pytest.raises(StartupError, match="vocabulary does not match"):
        Rig(hybrid_model, spec_draft_model=write_dense(tmp_path / "wide.gguf", vocab=900))
    with pytest.raises(StartupError, match="this model has 0"):
        Rig(dense_model, spec_type=("draft-mtp",))


def test_auto_leaves_the_head_unloaded_when_experts_are_on_the_cpu(moe_model):
    with Rig(moe_model) as usual, Rig(moe_model, cpu_moe=True) as split:
        assert usual.loaded.served.drafters == ("mtp", "lookup", "forced")
        assert split.loaded.served.drafters == ("lookup", "forced")


def test_a_drafter_that_is_never_right_is_reported_once(dense_model, tmp_path, caplog):
    stranger = write_dense(tmp_path / "stranger.gguf", seed=5)
    with Rig(dense_model, spec_type=("draft-simple",), spec_draft_model=stranger) as rig:
        rig.run(job(text(rng, 20), 150))
    assert caplog.text.count("may not fit this model") == 1


class Head:
    """The MTP block of a dense qwen35, in numpy. Output is equal even if drafts are wrong."""

    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        self.weights = {it.name.removeprefix("blk.4."): np.array(it.data) for it in reader.tensors}
        self.rotated = reader.fields["qwen35.rope.dimension_count"].contents()
        self.base = reader.fields["qwen35.rope.freq_base"].contents()

    def norm(self, x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * self.weights[f"{name}.weight"]

    def project(self, x, name):
        return x @ self.weights[f"{name}.weight"].T

    def rotate(self, x):
        half = self.rotated // 2
        angles = np.arange(len(x))[:, None, None] * self.base ** (-np.arange(half) / half)
        a, b, cos, sin = x[..., :half], x[..., half : 2 * half], np.cos(angles), np.sin(angles)
        return np.concatenate([a * cos - b * sin, a * sin + b * cos, x[..., 2 * half :]], -1)

    def __call__(self, tokens, rows):
        """The last position's logits and hidden row."""
        embedded = self.norm(self.weights["token_embd.weight"][tokens], "nextn.enorm")
        x = self.project(np.hstack([embedded, self.norm(rows, "nextn.hnorm")]), "nextn.eh_proj")
        read = self.norm(x, "attn_norm")
        queries, gates = np.split(self.project(read, "attn_q").reshape(-1, 4, 128), 2, -1)
        keys, values = (self.project(read, f"attn_{it}").reshape(-1, 2, 64) for it in "kv")
        query = self.rotate(self.norm(queries, "attn_q_norm"))[-1]
        keys = self.rotate(self.norm(keys, "attn_k_norm")).repeat(2, axis=1)
        scores = np.exp(np.einsum("hd,thd->ht", query, keys) / 8)
        mixed = np.einsum("ht,thd->hd", scores / scores.sum(1, keepdims=True), values.repeat(2, 1))
        x = x[-1] + self.project((mixed / (1 + np.exp(-gates[-1]))).ravel(), "attn_output")
        read = self.norm(x, "post_attention_norm")
        gate = self.project(read, "ffn_gate")
        x = x + self.project(gate / (1 + np.exp(-gate)) * self.project(read, "ffn_up"), "ffn_down")
        hidden = self.norm(x, "nextn.shared_head_norm")
        return self.project(hidden, "output"), hidden


def hidden_rows(path, tokens):
    settings = Settings(threads=1, **EXACT)
    with (
        Model(path, settings) as model,
        Context(model, settings, ContextShape(512, 1, 1)) as context,
    ):
        context.keep_hidden()
        context.decode([BatchItem(0, 0, tokens, 1)])
        return context.hidden()


def test_the_heads_logits_match_an_independent_version(hybrid_model, monkeypatch):
    """After chunked prompts, rollbacks, forks in the pool and a return from RAM."""
    head, seen = Head(hybrid_model), []
    with Rig(hybrid_model, spec_type=("draft-mtp",), ctx_size=256, batch_size=32, **EXACT) as rig:
        context = rig.loaded.speculator.drafter._context
        decode, sequences = context.decode, rig.cache._pool.sequences

        def watched(items, rows):
            logits = decode(items, rows)
            for item, row in zip(items, logits, strict=False):
                known = sequences[item.seq_id].tokens.tolist()
                seen.append((known, item.end - len(known), row.copy()))
            return logits

        monkeypatch.setattr(context, "decode", watched)
        jobs = [job(made.prompt, 14) for made in JOBS[:2]]
        rig.together(jobs)
        rig.run(job(text(rng, 250), 1))
        assert rig.run(jobs[0]).cached
        assert rig.stats.reused_tokens_total["ram"]

    assert len(seen) > 40
    for known, ahead, logits in seen[::2]:
        rows = hidden_rows(hybrid_model, known[:-1])
        tokens, rows = list(known), np.vstack([np.zeros_like(rows[:1]), rows])
        for _ in range(ahead + 1):
            expected, hidden = head(tokens, rows)
            tokens, rows = [*tokens, int(expected.argmax())], np.vstack([rows, hidden])
        assert logits == pytest.approx(expected, abs=0.01)
