"""A damaged slot or cache file is refused or computed again. It never changes a reply."""

import json
import random
import shutil

import msgspec
import pytest

from slotwise.cache import records, slot_file
from slotwise.cache.disk import Disk, FileLabel
from slotwise.cache.tree import PrefixTree
from slotwise.core.errors import RequestError
from tests.support.engine import Cold, Rig, chat, job, text
from tests.support.fuzzing import JSON_VALUES, damaged, fuzz

rng = random.Random(0)
JOB = job(chat(("system", text(rng, 100)), ("user", text(rng, 60))), 3, logprobs=0, id_slot=0)


def with_another_header(chance, path):
    """The checksum is right, as if a faulty release had written it."""
    with path.open("rb") as file:
        header = msgspec.to_builtins(slot_file.read_header(file))
        rest = file.read()
    place = chance.choice([header, header, header["marks"], chance.choice(header["parts"])])
    key = chance.choice([-1, 0, 1, 164, 2**40] if place is header["marks"] else list(place))
    place[key] = True if place is header["marks"] else chance.choice(JSON_VALUES)
    with path.open("wb") as file:
        file.write(slot_file.MAGIC)
        records.write(file, json.dumps(header).encode())
        file.write(rest)


@pytest.mark.parametrize("fixture", ["hybrid_model", "dense_model"])
def test_any_slot_file(fixture, request, tmp_path):
    model, path = request.getfixturevalue(fixture), tmp_path / "one.bin"
    with Rig(model, spec_type=("none",)) as rig, Cold(model) as cold:
        rig.run(JOB)
        rig.slot("save", 0, path)
        whole = path.read_bytes()

        def check(chance):
            rig.slot("erase", 0)
            path.write_bytes(whole)
            if chance.random() < 0.5:
                path.write_bytes(damaged(chance, whole))
            else:
                with_another_header(chance, path)
            report = rig.slot("restore", 0, path)
            if isinstance(report, RequestError):
                assert report.status == 400
            else:
                assert rig.slot("save", 0, tmp_path / "again.bin").tokens == report.tokens
                (tmp_path / "again.bin").unlink()
            outcome = rig.run(JOB)
            assert len(outcome.tokens) == 3
            cold.check(JOB, outcome)

        fuzz(check, 15, fixture)


def test_any_damage_to_cache_files(hybrid_model, tmp_path):
    folder = tmp_path / "cache"
    settings = {"cache_disk": 64, "cache_dir": folder, "spec_type": ("none",)}
    with Rig(hybrid_model, **settings) as rig:
        rig.run(JOB)
    files = {path: path.read_bytes() for path in sorted(folder.iterdir())}

    def check(chance):
        shutil.rmtree(folder)
        folder.mkdir()
        for path, data in files.items():
            other = chance.choice(list(files.values()))
            path.write_bytes(chance.choice([data, data, data, other, damaged(chance, data)]))
        with Rig(hybrid_model, **settings) as rig:
            outcome = rig.run(JOB)
        assert len(outcome.tokens) == 3
        cold.check(JOB, outcome)

    with Cold(hybrid_model) as cold:
        fuzz(check, 4)


def test_any_label_is_adopted_or_passed_over(tmp_path):
    """Labels are read at the start, before their checksums."""
    label = FileLabel("ours", b"root", 0, bytes(32), 8, False)
    disk, path = Disk(tmp_path, "ours"), tmp_path / label.name

    def check(chance):
        fields = json.loads(msgspec.json.encode(label))
        fields[chance.choice([*fields, "other"])] = chance.choice([*JSON_VALUES, "AAAA"])
        if chance.random() < 0.3:  # a stretch that is as long as it should be
            fields["start"] = chance.choice([-8, 8, 2**31, 2**63, 2**64])
            fields["end"] = fields["start"] + 8
        description = json.dumps(fields).encode()
        with path.open("wb") as file:
            records.write(file, chance.choice([description, damaged(chance, description)]))
        (found,) = disk.scan(PrefixTree("ours"))
        assert not found.entry or (found.entry.end, len(found.entry.block.tokens)) == (8, 8)

    fuzz(check, 200)
    disk.close()
