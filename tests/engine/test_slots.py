"""Saved slots. The files in slots/ were written by earlier releases: never change or remove one."""

import random
from pathlib import Path

import pytest

from slotwise.cache import records, slot_file
from tests.support.engine import Cold, Rig, chat, job, text
from tests.support.random_models import write_dense

rng = random.Random(0)
SYSTEM = "system", text(rng, 100)
JOB = job(chat(SYSTEM, ("user", text(rng, 60))), logprobs=0, id_slot=1)
TOKENS = 163 + 11  # the last token of a reply is not computed


def save(model, path):
    with Rig(model, spec_type=("none",)) as rig:
        rig.run(JOB)
        report = rig.slot("save", 1, path)
    assert (report.tokens, report.bytes) == (TOKENS, path.stat().st_size)
    return path


@pytest.fixture(scope="module")
def saved(hybrid_model, tmp_path_factory):
    return save(hybrid_model, tmp_path_factory.mktemp("slots") / "one.bin")


def restore_and_ask(model, path, **settings):
    """Returns how many tokens the restore had to compute."""
    with Rig(model, **{"spec_type": ("none",)} | settings) as rig, Cold(model) as cold:
        assert rig.slot("restore", 0, path).tokens == TOKENS
        computed = rig.stats.prompt_tokens_total
        cold.check(JOB, outcome := rig.run(JOB))
        assert outcome.cached >= 160
        assert rig.run(job(chat(SYSTEM, ("user", text(rng, 30))))).cached >= 100
    return computed


@pytest.mark.parametrize("fixture", ["hybrid_model", "swa_model", "dense_model"])
def test_a_restored_slot_reuses_its_prompt(fixture, request, tmp_path):
    model = request.getfixturevalue(fixture)
    assert restore_and_ask(model, save(model, tmp_path / "one.bin")) == 0


def test_other_settings_compute_it_from_its_tokens(hybrid_model, saved):
    assert restore_and_ask(hybrid_model, saved, spec_type=("draft-mtp",)) == TOKENS


def test_damaged_cells_are_computed_from_the_tokens(hybrid_model, saved, tmp_path):
    (path := tmp_path / "cut.bin").write_bytes(saved.read_bytes()[:-1000])
    assert restore_and_ask(hybrid_model, path) == TOKENS


@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("slots").glob("*.slot")), ids=str)
def test_slots_of_earlier_releases_open(hybrid_model, path):
    restore_and_ask(hybrid_model, path)


def test_a_slot_that_left_the_cache_is_still_saved(hybrid_model, tmp_path):
    with Rig(hybrid_model, ctx_size=256, cache_ram=0, spec_type=("none",)) as rig:
        rig.run(JOB)
        rig.run(job(text(rng, 240), id_slot=0))
        assert rig.slot("save", 1, tmp_path / "one.bin").tokens == TOKENS
        assert rig.slot("save", 3, tmp_path / "empty.bin").tokens == 0
        assert rig.slot("restore", 1, tmp_path / "empty.bin").tokens == 0


def test_an_uncached_request_is_saved_under_its_own_salt(dense_model, tmp_path):
    with Rig(dense_model) as rig:
        rig.run(job(JOB.prompt, id_slot=1, cache_prompt=False, cache_salt="a"))
        rig.slot("save", 1, tmp_path / "one.bin")
    with Rig(dense_model) as rig:
        rig.slot("restore", 0, tmp_path / "one.bin")
        assert [rig.run(job(JOB.prompt, cache_salt=salt)).cached for salt in "ba"] == [0, 162]


def test_erasing_forgets_the_prompt(hybrid_model):
    with Rig(hybrid_model, spec_type=("none",)) as rig:
        rig.run(JOB)
        assert rig.slot("erase", 1).tokens == TOKENS
        assert rig.run(JOB).cached == 0


def test_what_cannot_be_restored_is_refused_with_the_cause(hybrid_model, saved, tmp_path):
    (tmp_path / "other").write_bytes(b"qsgg" + bytes(100))
    (tmp_path / "header").write_bytes(saved.read_bytes().replace(b'"salt"', b'"Salt"'))
    with (tmp_path / "newer").open("wb") as file:
        file.write(slot_file.MAGIC)
        records.write(file, b'{"version": 99}')
    causes = {"missing": "No such file", "other": "not a slot", "header": "checksum", "newer": "99"}
    with Rig(hybrid_model, ctx_size=128) as rig:
        for name, cause in causes.items():
            error = rig.slot("restore", 0, tmp_path / name)
            assert (error.status, cause in error.message) == (400, True), error.message
        assert "174 tokens" in rig.slot("restore", 0, saved).message
        assert rig.slot("save", 0, saved / "below-a-file").status == 507
    with Rig(write_dense(tmp_path / "wide.gguf", vocab=600)) as rig:
        assert "another vocabulary" in rig.slot("restore", 0, saved).message
