"""Drafters in files of their own. `make test-parity` compares their drafts with llama-server's."""

import random
from collections import defaultdict

import pytest

from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from slotwise.models.plan.estimate import Estimator
from slotwise.models.plan.machine import Machine
from tests.support.command import slotwise
from tests.support.engine import EXACT, Rig, chat, job, text
from tests.support.random_drafters import (
    PAIRS,
    headless,
    write_assistant,
    write_dflash,
    write_eagle3,
    write_gemma4,
    write_head,
    write_pair,
)
from tests.support.random_models import write_hybrid, write_sliding
from tests.support.vision import ColdVision, Gallery

rng = random.Random(1)
SYSTEM = "system", text(rng, 300)
JOBS = [job(chat(SYSTEM, ("user", text(rng, length))), 24) for length in (5, 20, 90)]


@pytest.fixture(scope="module", params=PAIRS)
def pair(request, tmp_path_factory):
    return write_pair(request.param, tmp_path_factory.mktemp("pair"))


def test_replies_are_plain_replies_together_and_from_the_cache(pair):
    model, draft, spec_type = pair
    with Rig(model, spec_type=("none",), cache_prompt=False, **EXACT) as rig:
        plain = [rig.run(each).tokens for each in JOBS]
    with Rig(model, spec_type=(spec_type,), spec_draft_model=draft, ctx_size=768, **EXACT) as rig:
        cold, from_pool = rig.together(JOBS), rig.together(JOBS)
        rig.run(job(text(rng, 760), 1))
        from_ram = rig.together(JOBS)
        assert rig.stats.reused_tokens_total["ram"]
    for outcomes in cold, from_pool, from_ram:
        assert [outcome.tokens for outcome in outcomes] == plain
        usages = [outcome.end.usage for outcome in outcomes]
        accepted = sum(usage.draft_accepted for usage in usages)
        assert 8 < accepted < sum(usage.draft_tokens for usage in usages)
    assert all(outcome.cached for outcome in from_pool + from_ram)


def test_drafts_are_the_same_alone_together_and_from_the_cache(pair, monkeypatch):
    """A drafter that reads a neighbour's rows, or loses its cells, changes no reply."""
    model, draft, spec_type = pair
    jobs = [job(text(random.Random(length), length), 12) for length in (40, 75, 130)]
    seen = defaultdict(list)  # the drafts that followed each text

    def watched(*arguments):
        drafts = propose(*arguments)
        for stream, each in drafts.items():
            seen[tuple(stream.tokens)].append(tuple(each.tokens))
        return drafts

    with Rig(model, spec_type=(spec_type,), spec_draft_model=draft, ubatch_size=32, **EXACT) as rig:
        propose = rig.loaded.speculator.propose
        monkeypatch.setattr(rig.loaded.speculator, "propose", watched)
        rig.together(jobs)
        assert all(rig.run(each).cached for each in jobs)
        assert rig.cache.make_room(rig.cache.capacity)
        assert all(rig.run(each).cached for each in jobs)
    assert len(seen) > len(jobs)
    assert all(drafts == drafts[:1] * 3 for drafts in seen.values())


def test_replies_about_an_image_are_right_from_every_tier(pair, projector):
    model, draft, spec_type = pair
    flags = {"spec_type": (spec_type,), "spec_draft_model": draft, "mmproj": projector}
    with Rig(model, ctx_size=768, **flags, **EXACT) as rig, ColdVision(model, projector) as cold:
        gallery = Gallery(rig)
        image = gallery.tokens(1, 320, 256)
        for length in 20, 25, 30:
            made = gallery.job(chat(SYSTEM, ("user", [*image, *text(rng, length)])))
            cold.check(made, outcome := rig.run(made))
            assert outcome.end.usage.draft_tokens
            if length == 25:
                assert rig.cache.make_room(rig.cache.capacity)
        assert rig.stats.reused_tokens_total["ram"] >= made.prompt.images[0].end


def test_auto_knows_the_file_and_the_plan_counts_it(pair):
    model, draft, _ = pair
    with Rig(model, spec_draft_model=draft, spec_draft_n_max=15, warmup=True, fit="on") as rig:
        assert rig.loaded.served.drafters[0] != "model"
        assert sum(len(outcome.tokens) for outcome in rig.together(JOBS)) == 3 * 24
        settings = rig.loaded.settings
    with Estimator(settings, model, Machine.here(settings)) as estimator:
        assert estimator.measure(settings).parts["draft model"].total() > draft.stat().st_size


def test_a_drafter_has_its_own_cache_types(hybrid_model):
    def types(**settings):
        with Rig(hybrid_model, cache_type_k="q8_0", cache_type_v="q8_0", **settings) as rig:
            return rig.loaded.speculator.drafter._context.transcript, rig.loaded.identity

    (usual, identity), (given, other) = types(), types(spec_draft_type_k="q4_0")
    assert usual.mentions("K (f16)") and usual.mentions("V (f16)")
    assert given.mentions("K (q4_0)") and given.mentions("V (f16)")
    assert identity != other


@pytest.mark.parametrize("spec_type", ["auto", "draft-mtp"])
def test_a_declared_head_without_tensors_is_done_without(tmp_path, caplog, spec_type):
    stripped = write_hybrid(tmp_path / "stripped.gguf", edit=headless)
    with Rig(stripped, spec_type=(spec_type,), fit="on") as rig:
        assert "mtp" not in rig.loaded.served.drafters
        assert len(rig.run(JOBS[0]).tokens) == 24
    assert caplog.text.count("declares an MTP head but lacks its tensors") == 1


def test_a_drafter_that_does_not_fit_is_refused(hybrid_model, dense_model, tmp_path):
    def refusal(model, draft, *spec_type):
        with pytest.raises(StartupError) as error:
            Rig(model, spec_draft_model=draft, spec_type=spec_type or ("auto",))
        return str(error.value)

    eagle, head = write_eagle3(tmp_path / "eagle.gguf"), write_head(tmp_path / "head.gguf")
    wide = write_head(tmp_path / "wide.gguf", embd=256)
    assistant = write_assistant(tmp_path / "assistant.gguf", write_gemma4(tmp_path / "gemma.gguf"))
    dflash = write_dflash(tmp_path / "dflash.gguf", hybrid_model)
    assert "reads layers (1, 2, 4), and the model has 2" in refusal(dense_model, eagle)
    assert "its width is 256, and the model's is 128" in refusal(hybrid_model, wide)
    assert "it assists gemma4, and the model is qwen35" in refusal(hybrid_model, assistant)
    assert "--spec-type draft-dflash, not draft-mtp" in refusal(hybrid_model, dflash, "draft-mtp")
    assert "needs its drafter's file" in refusal(hybrid_model, None, "draft-eagle3")
    assert "is a drafter; pass it to -md" in refusal(head, None)
    with pytest.raises(ValueError, match="not both"):
        Settings(spec_type=("draft-mtp", "draft-dflash"))


def test_a_model_whose_layers_cannot_be_read_is_named_as_the_cause(tmp_path):
    model = write_sliding(tmp_path / "model.gguf")
    eagle = write_eagle3(tmp_path / "eagle.gguf", layers=(0, 1, 1))
    ended = slotwise("--port", 0, "-m", model, "-md", eagle)
    assert ended.returncode and "does not expose this model's layers" in ended.stderr
