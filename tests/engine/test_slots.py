"""Saved slots. The files in slots/ were written by earlier releases: never change or remove one."""

import base64
import json
import random
from pathlib import Path

import pytest

from slotwise.cache import records, slot_file
from slotwise.cache.tokens import pack
from slotwise.core.files import remove_leftovers, replacing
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


def talk(rig, messages, turns, slot, raw=False):
    """Each reply is sent back reworded, so every turn leaves a branch. Returns the jobs."""
    jobs = []
    for _ in range(turns):
        messages = [*messages, ("user", text(rng, 60))]
        prompt = chat(*messages)
        jobs.append(job(prompt.tokens if raw else prompt, 30, logprobs=0, id_slot=slot))
        rig.run(jobs[-1])
        messages = [*messages, ("assistant", [60, 61, 62, *text(rng, 20)])]
    return jobs


def write_everything(rig):
    rig.cache.make_room(rig.cache.capacity)
    for _ in rig.cache.save_slowly():
        rig.settle()


def tokens_in_files(folder):
    labels = []
    for path in folder.iterdir():
        with path.open("rb") as file:
            labels.append(base64.b64decode(json.loads(records.peek(file))["tokens"]))
    return b"".join(labels)


@pytest.mark.parametrize("raw", [False, True], ids=["chat", "raw"])
@pytest.mark.parametrize("fixture", ["hybrid_model", "dense_model"])
def test_erasing_takes_a_conversations_branches_from_every_tier(fixture, raw, request, tmp_path):
    with Rig(request.getfixturevalue(fixture), cache_disk=64, cache_dir=tmp_path) as rig:
        talk(rig, [SYSTEM], 3, slot=0, raw=raw)
        write_everything(rig)
        assert list(tmp_path.iterdir())
        rig.slot("erase", 0)
        stats = rig.stats
        assert (stats.pool_used_tokens, stats.cache_ram_bytes, stats.cache_disk_bytes) == (0, 0, 0)
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("cache_ram", [0, 64])
@pytest.mark.parametrize("fixture", ["hybrid_model", "swa_model", "dense_model"])
def test_erasing_cuts_a_block_that_others_share(fixture, cache_ram, request, tmp_path):
    model = request.getfixturevalue(fixture)
    settings = {"cache_ram": cache_ram, "cache_disk": 64, "cache_dir": tmp_path}
    with Rig(model, **settings) as rig:
        first, *_ = talk(rig, [SYSTEM], 2, slot=0)
        write_everything(rig)  # its first block now holds the system prompt and the secret
        (other,) = talk(rig, [SYSTEM], 1, slot=1)
        rig.run(job(text(rng, 40), id_slot=1))
        write_everything(rig)
        secret = pack(first.prompt.tokens[105:125]).tobytes()
        assert secret in tokens_in_files(tmp_path)
        rig.slot("erase", 0)
        rig.settle()
        assert secret not in tokens_in_files(tmp_path)
    assert secret not in tokens_in_files(tmp_path)
    with Rig(model, **settings) as rig, Cold(model) as cold:
        for made, cached in ((other, range(160, 163)), (first, range(100, 103))):
            cold.check(made, outcome := rig.run(made))
            assert outcome.cached in cached


def test_a_branch_that_another_slot_holds_is_erased_with_that_slot(hybrid_model):
    with Rig(hybrid_model) as rig:
        start = [SYSTEM, ("user", text(rng, 60)), ("assistant", text(rng, 30))]
        (ours,), (theirs,) = talk(rig, start, 1, slot=0), talk(rig, start, 1, slot=1)
        write_everything(rig)
        rig.slot("erase", 0)
        assert rig.run(theirs).cached >= 250
        assert rig.run(ours).cached < 195
        for slot in (0, 1):
            rig.slot("erase", slot)
        assert (rig.stats.pool_used_tokens, rig.stats.cache_ram_bytes) == (0, 0)


def test_a_restored_slot_is_erased_with_its_branches(hybrid_model, tmp_path):
    with Rig(hybrid_model) as rig:
        talk(rig, [SYSTEM], 3, slot=0)
        rig.slot("save", 0, tmp_path / "one.bin")
        rig.run(job(text(rng, 8), 1, id_slot=0, cache_prompt=False))
        rig.slot("restore", 1, tmp_path / "one.bin")
        rig.slot("erase", 1)
        assert (rig.stats.pool_used_tokens, rig.stats.cache_ram_bytes) == (0, 0)


def test_an_empty_slot_replaces_no_saved_one(dense_model, tmp_path):
    path = save(dense_model, tmp_path / "one.bin")
    before = path.read_bytes()
    with Rig(dense_model) as rig:
        assert "slot 0 is empty" in rig.slot("save", 0, path).message
        assert [rig.slot("save", 0, tmp_path / "empty.bin").tokens for _ in range(2)] == [0, 0]
    assert path.read_bytes() == before


def test_a_checkpoint_that_cannot_be_read_is_left_out_of_the_file(hybrid_model, tmp_path):
    folder, path = tmp_path / "cache", tmp_path / "one.bin"
    with Rig(
        hybrid_model, cache_ram=0, cache_disk=64, cache_dir=folder, spec_type=("none",)
    ) as rig:
        rig.run(JOB)
        rig.settle()
        (lost,) = folder.glob("*-state-100.*")
        lost.unlink()
        rig.slot("save", 1, path)
    with Rig(hybrid_model, spec_type=("none",)) as rig, Cold(hybrid_model) as cold:
        rig.slot("restore", 0, path)
        assert rig.stats.prompt_tokens_total == 0
        cold.check(JOB, outcome := rig.run(JOB))
        assert outcome.cached >= 160


def test_only_abandoned_temporary_files_are_removed(tmp_path):
    for name in (".slotwise-abandoned.part", "a users.abcdefgh.part"):
        (tmp_path / name).touch()
    with replacing(tmp_path / "in progress"):
        remove_leftovers(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"in progress", "a users.abcdefgh.part"}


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
