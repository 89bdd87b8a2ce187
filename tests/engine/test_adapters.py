"""LoRA adapters, against bare llama.cpp on the weights that merging them gives."""

import random
from contextlib import ExitStack

import pytest

from slotwise.core.adapters import mix, mix_in, salted
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from slotwise.engine import turns
from slotwise.models.plan import Estimator, Machine
from slotwise.models.resolve import located
from tests.support.adapters import write_adapter, write_merged
from tests.support.engine import Cold, Rig, job, text

SCALES = [(0, 0), (1, 0), (0.5, 0), (0.5, -1)]
PROMPT = text(random.Random(0), 300)


def jobs_for(rig, scales=SCALES, **options):
    mixes = [mix(rig.loaded.served.bounds.adapters, each) for each in scales]
    return [job(PROMPT, logprobs=0, cache_salt=salted("", each), **options) for each in mixes]


@pytest.fixture
def lora(dense_model, tmp_path):
    return [write_adapter(tmp_path / f"{seed}.gguf", dense_model, seed) for seed in range(2)]


@pytest.mark.parametrize("name", ["dense_model", "hybrid_model"])
def test_each_mix_equals_its_merged_weights_in_every_tier(request, name, tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "TURN_SECONDS", 0)
    model = request.getfixturevalue(name)
    lora = [write_adapter(tmp_path / f"{seed}.gguf", model, seed) for seed in range(2)]
    settings = {"cache_disk": 64, "cache_dir": tmp_path / "cache", "ctx_size": 1024}
    with ExitStack() as stack:
        oracles = []
        for index, scales in enumerate(SCALES):
            merged = write_merged(
                tmp_path / f"m{index}", model, dict(zip(lora, scales, strict=True))
            )
            oracles.append(stack.enter_context(Cold(merged)))

        def check(rig, scales):
            jobs = jobs_for(rig, scales)
            outcomes = rig.together(jobs)
            for oracle, each, outcome in zip(oracles, jobs, outcomes, strict=True):
                oracle.check(each, outcome)
            assert len({tuple(outcome.tokens) for outcome in outcomes}) == len(SCALES)
            return [outcome.cached > 250 for outcome in outcomes]

        with Rig(model, lora=lora, **settings) as rig:  # its pool holds three of the four
            assert not any(check(rig, SCALES)) and all(check(rig, SCALES))
            assert rig.stats.reused_tokens_total["ram"]
        with Rig(model, lora=lora[::-1], **settings) as rig:
            assert all(check(rig, [scales[::-1] for scales in SCALES]))


def test_mixes_take_equal_turns_and_one_without_work_gives_its_up():
    ring, (a, b, c) = turns.Turns(), [((name, 1.0),) for name in "abc"]
    half = turns.TURN_SECONDS / 2
    assert [ring.advance({a, b, c}, half * n) for n in range(8)] == [a, a, b, b, c, c, a, a]
    assert [ring.advance(wanted, half * 7) for wanted in ({c}, {a, c}, set(), {a})] == [c, c, c, a]


def test_a_short_reply_does_not_wait_for_another_mix_s_long_one(dense_model, lora, monkeypatch):
    monkeypatch.setattr(turns, "TURN_SECONDS", 0)
    with Rig(dense_model, lora=lora, spec_type="none") as rig:
        long = rig.outcomes[rig.submit(jobs_for(rig, max_tokens=999)[1])]
        short = rig.outcomes[rig.submit(jobs_for(rig, max_tokens=20)[2])]
        while not short.end:
            rig.step()
        assert 15 < len(long.tokens) < 25


def test_a_saved_slot_is_computed_again_with_its_adapters(dense_model, lora, tmp_path):
    path = tmp_path / "slot"
    with Rig(dense_model, lora=lora) as rig:
        rig.run(asked := jobs_for(rig, id_slot=0)[2])
        rig.slot("save", 0, path)
    with Rig(dense_model, lora=lora[:1], cache_type_k="f32") as rig:
        assert rig.slot("restore", 0, path).tokens > len(PROMPT)
        outcome = rig.run(asked)
        assert outcome.cached == len(PROMPT) - 1
    with Cold(write_merged(tmp_path / "merged", dense_model, {lora[0]: 0.5})) as cold:
        cold.check(asked, outcome)
    with Rig(dense_model, lora=lora[1:]) as rig:
        assert "adapter that is not loaded" in rig.slot("restore", 0, path).message
        assert rig.run(asked).end.status == 503


def test_the_spelling_of_a_mix_stays_because_saved_slots_hold_it():
    adapters = mix(["bb", "aa", "bb", "cc"], [0.25, -1e-05, 0.25, 0])
    assert salted("s", adapters) == "s+lora:aa:-1e-05+lora:bb:0.5"
    assert mix_in("s+lora:aa:-1e-05+lora:bb:0.5") == adapters


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"type": "control_vector"}, "is not a LoRA GGUF"),
        ({"lora__alpha": 8}, "alpha' has a value of the wrong type"),
        ({"alora__invocation_tokens": [1]}, "is an activated LoRA"),
        ({}, "arch mismatch"),
    ],
)
def test_an_adapter_that_cannot_work_is_named(dense_model, hybrid_model, tmp_path, keys, cause):
    path = write_adapter(tmp_path / "bad.gguf", hybrid_model, **keys)
    with pytest.raises(StartupError, match=f"bad.gguf.*{cause}"):
        Rig(dense_model, lora=[path])


def test_a_file_in_the_wrong_role_gets_its_remedy(dense_model, lora, tmp_path):
    with pytest.raises(StartupError, match="pass it to --lora"):
        located(Settings(model=lora[0]))
    for path in tmp_path, tmp_path / "adapter_model.safetensors", dense_model:
        with pytest.raises(StartupError, match="convert_lora_to_gguf"):
            Rig(dense_model, lora=[path])


def test_the_planner_counts_adapters(dense_model, lora):
    settings = Settings(lora=lora, ctx_size=256, device="none")
    with Estimator(settings, dense_model, Machine.here(settings)) as estimator:
        planned = estimator.measure(settings).parts["adapters"]["RAM"]
    assert planned == pytest.approx(sum(path.stat().st_size for path in lora), rel=0.1)
