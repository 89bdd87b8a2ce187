"""`pull`, `list`, `rm` and `plan -hf`, against a hub of our own."""

import json
import re

import pytest

from slotwise.cli import commands
from slotwise.core.errors import StartupError
from tests.models.checkpoints import write_checkpoint
from tests.models.splitting import split_model
from tests.support.random_models import write_dense


@pytest.fixture
def run(capsys, hub, monkeypatch):
    # In this process, the hub's client has read HF_ENDPOINT long ago.
    monkeypatch.setenv("MODEL_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")

    def run(command, *words, status=0):
        assert commands.load(command).run([*map(str, words)]) == status
        return capsys.readouterr().out

    return run


def listed(run):
    return [re.split("  +", line) for line in run("list").splitlines()[1:-2]]


def test_what_is_pulled_is_listed_and_can_be_removed(run, hub, dense_model, draft_model, tmp_path):
    small = hub.publish("a/b", "m-UD-Q4_K_XL.gguf", draft_model)
    split = split_model(dense_model, small.with_name("m-Q8_0.gguf"))
    paths = run("pull", "a/b:q4_k_xl", "hf.co/a/b:Q8_0").split()
    assert [path.rpartition("/")[2] for path in paths] == [small.name, split[0].name]
    blobs = tmp_path / "cache/models--a--b/blobs"
    (blobs / f"{'0' * 64}.downloadInProgress").write_bytes(bytes(2**20))
    sizes = [small.stat().st_size, sum(part.stat().st_size for part in split)]
    assert listed(run) == [
        ["a/b:UD-Q4_K_XL", f"{sizes[0] / 2**20:.1f} MiB", small.name],
        ["a/b:Q8_0", f"{sizes[1] / 2**20:.1f} MiB", split[0].name],
        ["a/b", "1.0 MiB", "-", "unfinished"],
    ]

    with pytest.raises(StartupError, match="a/b has no Q2_K"):
        run("rm", "a/b:Q8_0", "a/b:Q2_K")
    assert "Would remove" in run("rm", "a/b", "--dry-run")
    assert len(list(blobs.iterdir())) == 5
    run("rm", "a/b:Q8_0")
    assert len(list(blobs.iterdir())) == 2
    assert run("pull", "a/b", "--offline").split() == paths[:1]
    run("rm", "a/b")
    assert not blobs.parent.exists()
    assert run("list").startswith("No model")


def test_llama_servers_flag_lists_the_same(run, hub, draft_model, capsys):
    hub.publish("a/b", "m-Q8_0.gguf", draft_model)
    run("pull", "a/b")
    with pytest.raises(SystemExit, match="0"):
        run("serve", "--cache-list")
    printed = capsys.readouterr().out
    assert "a/b:Q8_0" in printed and printed == run("list")


def test_other_programs_files_are_left_alone(run, hub, tmp_path):
    write_checkpoint(hub.root / "a/b")
    run("pull", "a/b")
    (snapshot,) = tmp_path.glob("cache/models--a--b/snapshots/*")
    (snapshot / "model.onnx").write_text("another program's")
    assert [row[3] for row in listed(run)] == ["converted", "no longer needed"]
    run("rm", "a/b")
    assert [path.name for path in snapshot.iterdir()] == ["model.onnx"]
    assert not list(tmp_path.glob("cache/slotwise/models/a/*"))
    with pytest.raises(StartupError, match="a/b is not downloaded"):
        run("rm", "a/b")


def test_plan_compares_the_quants_by_their_headers(run, hub, tmp_path):
    (hub.root / "a/b").mkdir(parents=True)
    for dtype in "q4_0", "q8_0", "f32":
        design = {"embd": 512, "ff": 2048, "layers": 2, "ctx": 65536, "weightless": True}
        write_dense(hub.root / f"a/b/m-{dtype.upper()}.gguf", dtype=dtype, **design)
    (hub.root / "a/b/m-Q2_K.gguf").write_text("<html>")
    machine = ["--vram", "40M", "-fitt", 0, "--ram", "8G", "-ngl", "all", "-ub", 64, "--json"]
    plan = json.loads(run("plan", "-hf", "a/b", *machine))
    broken, small, medium, large = plan["quants"]
    assert [quant["name"] for quant in plan["quants"]] == ["Q2_K", "Q4_0", "Q8_0", "F32"]
    assert small["context"] > medium["context"] > large["context"]
    assert "web page" in broken["note"]
    assert max(stop for _, stop in hub.ranges) < small["size"]
    assert not list(tmp_path.glob("cache/**/*.gguf"))

    local = json.loads(run("plan", "-m", hub.root / "a/b/m-Q8_0.gguf", *machine))
    assert (plan["model"], plan["memory"]) == ("a/b: m-Q8_0.gguf", local["memory"])
    assert "Q4_0" in run("plan", "-hf", "a/b", *machine[:-1])
