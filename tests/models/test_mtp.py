from unittest.mock import Mock

import gguf
import pytest

from slotwise.cli.commands import mtp
from slotwise.core.errors import StartupError
from slotwise.models import rewrite
from tests.models.splitting import split_model
from tests.support.random_models import write_hybrid
from tests.support.server import Server

LAYERS = "qwen35.attention.recurrent_layers"


def run(*words):
    assert mtp.run([*map(str, words)]) == 0


def contents(path):
    """As gguf's own reader sees the file."""
    reader = gguf.GGUFReader(path)
    keys = {key: (field.types, field.contents()) for key, field in reader.fields.items()}
    return keys, {t.name: (t.tensor_type, list(t.shape), t.data.tobytes()) for t in reader.tensors}


@pytest.mark.parametrize("kind", ["dense", "moe", "split"])
def test_strip_then_graft_gives_the_model_back(kind, hybrid_model, moe_model, tmp_path, capsys):
    source = original = moe_model if kind == "moe" else hybrid_model
    if kind == "split":
        source = split_model(original, tmp_path / "m.gguf")[1]
    run("strip", source, bare := tmp_path / "bare.gguf")
    keys, tensors = contents(bare)
    assert not [name for name in [*keys, *tensors] if "nextn" in name or "split" in name]
    run("graft", bare, source, tmp_path / "again.gguf", "-t", 1)
    assert contents(tmp_path / "again.gguf") == contents(original)
    assert "The head guesses the model's next token" in capsys.readouterr().out


def test_a_drive_without_modes_keeps_the_result(hybrid_model, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fchmod", Mock(side_effect=PermissionError))
    rewrite.write(model := rewrite.read(hybrid_model), tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").stat().st_size == model.size


def test_a_grafted_head_drafts_and_changes_no_text(tmp_path):
    by_layer = {LAYERS: [True, True, True, False, False]}
    original = write_hybrid(tmp_path / "m.gguf", layers=4, attn_every=4, metadata=by_layer)
    run("strip", original, bare := tmp_path / "bare.gguf")
    assert rewrite.read(bare).metadata[LAYERS] == (True, True, True, False)
    run("graft", bare, original, grafted := tmp_path / "grafted.gguf", "-t", 1)
    assert contents(grafted) == contents(original)
    replies = []
    for model, drafts in (bare, "none"), (grafted, "draft-mtp"):
        with Server(model, "-c", 256, "--spec-type", drafts) as server:
            replies.append(server.post("/completion", prompt="the", n_predict=64, temperature=0))
    assert replies[0]["content"] == replies[1]["content"]
    assert replies[1]["timings"]["draft_n_accepted"] > 0


def test_a_head_that_fits_but_guesses_badly_is_found_out(hybrid_model, tmp_path, capsys):
    def percent(donor, name):
        run("graft", hybrid_model, donor, tmp_path / name, "-t", 1)
        out = capsys.readouterr().out
        assert "in place of its own" in out
        return int(out.rpartition("(")[2].partition("%")[0])

    (stranger := tmp_path / "stranger.gguf").write_bytes(hybrid_model.read_bytes())
    (join,) = (t for t in gguf.GGUFReader(stranger, "r+").tensors if "eh_proj" in t.name)
    join.data[:] = join.data[::-1].copy()
    assert percent(stranger, "foreign.gguf") < 5 < 30 < percent(hybrid_model, "own.gguf")


def test_what_cannot_work_is_refused_and_writes_nothing(
    hybrid_model, moe_model, dense_model, tmp_path
):
    wider = write_hybrid(tmp_path / "wider.gguf", embd=256)
    run("strip", hybrid_model, bare := tmp_path / "bare.gguf")
    out = tmp_path / "out.gguf"
    for words, reason in [
        (["graft", bare, wider, out], r"does not fit: .*blk\.\d+\..* wrong shape"),
        (["graft", bare, moe_model, out], "qwen35moe does not fit qwen35"),
        (["graft", hybrid_model, bare, out], "donor has no MTP head"),
        (["graft", bare, out], "write `slotwise mtp graft IN DONOR OUT`"),
        (["strip", dense_model, out], "has no MTP head"),
        (["strip", wider, wider], "exists"),
        (["strip", wider, tmp_path / "m-00001-of-00002.gguf"], "the result is one file"),
    ]:
        with pytest.raises(StartupError, match=reason):
            run(*words)
    assert sorted(tmp_path.iterdir()) == [bare, wider]
