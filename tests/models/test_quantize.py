"""The oracle is llama.cpp's own loop, in this process. tests/parity has llama-quantize itself."""

import math
import shlex
import shutil
import signal
import subprocess
import sys

import gguf
import llama_cpp
import numpy as np
import pytest

from slotwise.backend import quants
from slotwise.backend.context import Context, ContextShape
from slotwise.backend.model import Model
from slotwise.cli.commands import quantize
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from slotwise.models import checkup, rewrite, tq3
from tests.models.splitting import split_model
from tests.support.command import refusal
from tests.support.imatrix import write_imatrix
from tests.support.random_models import write_dense, write_hybrid
from tests.support.server import wait_for

# One block, and what the fork's dequantize_row_tq3_4s makes of it.
TQ3_BLOCK = bytes.fromhex("ff009bd488c6fa13579be42d715ea0cf")
TQ3_WEIGHTS = [
    0.018723, 0.269791, -0.281805, 0.025582, -0.849048, 0.235963, -0.134471, 0.032989,
    -0.017250, 0.124436, -0.607610, -0.002034, -0.523244, -0.229732, 0.159934, -0.112366,
    0.028147, 0.148658, -0.520637, -0.026256, -0.629676, 0.234495, 0.132577, -0.107602,
    0.026674, -0.294012, -0.194832, 0.001360, -0.955480, -0.231200, -0.161828, 0.037752,
]  # fmt: skip


@pytest.fixture(scope="module")
def model(model_folder):
    """A MoE whose rows are wide enough for K-quants."""
    return write_hybrid(model_folder / "wide.gguf", embd=256, ff=256, experts=2, dtype="f16")


def run(*words):
    assert quantize.run([*map(str, words)]) == 0


def tensors(path):
    listed = rewrite.read(path).tensors.items()
    return [(name, t.shape, t.type, b"".join(t.pieces(2**20))) for name, t in listed]


@pytest.mark.parametrize("kind", ["Q4_K_M", "MXFP4_MOE", "BF16"])
def test_the_tensors_are_those_of_llama_cpp(model, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("slotwise.models.quantize.SLAB", 10_000)
    run(model, tmp_path / "ours.gguf", kind.lower(), 2)
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread = quants.FILE_TYPES[kind], 1
    assert not llama_cpp.llama_model_quantize(bytes(model), bytes(tmp_path / "theirs"), params)
    assert tensors(tmp_path / "ours.gguf") == tensors(tmp_path / "theirs")
    assert rewrite.read(tmp_path / "ours.gguf").encoded == rewrite.read(tmp_path / "theirs").encoded


def test_a_split_model_gives_one_file(dense_model, tmp_path):
    run(split_model(dense_model, tmp_path / "m.gguf")[0], tmp_path / "joined.gguf", "Q8_0")
    run(dense_model, tmp_path / "whole.gguf", "Q8_0")
    assert (tmp_path / "joined.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()


def test_both_formats_of_importance_matrix_steer_alike(model, tmp_path):
    results = []
    for name in "imatrix.gguf", "imatrix.dat", None:
        flags = ["--imatrix", write_imatrix(tmp_path / name, model)] if name else []
        run(*flags, "--pure", model, tmp_path / f"{name}.out", "Q4_0")
        results.append(tensors(tmp_path / f"{name}.out"))
    assert results[0] == results[1] != results[2]


def test_a_dry_run_says_what_a_type_really_yields(dense_model, model, capsys):
    run("--dry-run", dense_model, "MXFP4_MOE")
    out, err = capsys.readouterr()
    assert out.splitlines()[1].startswith("Q8_0")
    assert "it is plain Q8_0" in err
    run("--dry-run", model, "Q8_0", "--tensor-type", "exps=nvfp4", "--tensor-type", "typo=f16")
    out, err = capsys.readouterr()
    assert "\nNVFP4 " in out
    assert "typo=F16 gives no tensor that type" in err


def test_what_cannot_work_is_refused_before_it_starts(model, dense_model, tmp_path, monkeypatch):
    small = write_dense(tmp_path / "q8.gguf", dtype="q8_0")
    headless = write_imatrix(tmp_path / "imatrix.gguf", model, without="blk.4.")
    out = tmp_path / "out.gguf"
    for words, reason in [
        ([small, out, "Q4_0"], "is Q8_0 already.*--allow-requantize"),
        ([model, out, "IQ2_XS"], "pass --imatrix FILE"),
        ([model, out, "IQ2_XS", "--imatrix", headless], r"--tensor-type 'blk.4\[.\]=q8_0'"),
        ([dense_model, out, "Q4_0", "--imatrix", headless], "is of another model"),
        ([model, out, "Q4_0", "--imatrix", small], "not an importance matrix"),
        ([model, out, "Q4_0", "--imatrix", __file__], "not an importance matrix"),
        ([dense_model, out, "Q8_0", "--output-tensor-type", "q6_k"], "a block has 256"),
        ([model, out, "NVFP4"], "only tensors have this type"),
        ([model, out, "Q8_0", "--tensor-type", "(=q8_0"], "regular expression"),
        ([small, small, "Q4_0", "--allow-requantize"], "exists"),
    ]:
        with pytest.raises(StartupError, match=reason):
            run(*words)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 1000))
    with pytest.raises(StartupError, match=r"this needs .* MiB in .*, where 0\.0 MiB is free"):
        run(model, out, "Q8_0")
    assert sorted(tmp_path.iterdir()) == [headless, small]


def test_a_late_failure_leaves_no_file(dense_model, tmp_path):
    (path := tmp_path / "nan.gguf").write_bytes(dense_model.read_bytes())
    gguf.GGUFReader(path, "r+").tensors[-1].data.flat[0] = np.nan
    with pytest.raises(StartupError, match="NaN"):
        run(path, tmp_path / "out.gguf", "Q8_0")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_job_leaves_no_file(smol_model, dense_model, tmp_path, stop):
    words = ["quantize", "--allow-requantize", smol_model, tmp_path / "out.gguf", "IQ4_NL", "1"]
    with subprocess.Popen([sys.executable, "-m", "slotwise", *words]) as process:
        wait_for(lambda: list(tmp_path.iterdir()))
        process.send_signal(stop)
    if stop == signal.SIGKILL:  # the next job tidies up
        run(dense_model, tmp_path / "next.gguf", "Q8_0")
    assert {path.name for path in tmp_path.iterdir()} <= {"next.gguf"}


def test_tq3_is_read_as_the_fork_reads_it():
    assert tq3.dequantize(TQ3_BLOCK * 2) == pytest.approx(TQ3_WEIGHTS * 2, abs=1e-6)


def with_tq3(source, path, block_bytes=16):
    """Its feed-forward weights are replaced by random blocks."""
    model, chance = rewrite.read(source), np.random.default_rng(0)
    for name in (name for name in model.tensors if "ffn_up" in name):
        shape = model.tensors[name].shape
        data = chance.integers(0, 160, math.prod(shape) // 32 * block_bytes, np.uint8).tobytes()
        model.tensors[name] = rewrite.Tensor(shape, tq3.TYPE, len(data), lambda _, d=data: [d])
    rewrite.write(model, path)
    return path


def test_starting_on_tq3_prints_a_command_that_makes_it_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = write_dense(tmp_path / "base.gguf", dtype="q8_0")
    fork = with_tq3(base, tmp_path / "my model-TQ3_4S.gguf")
    _, command, *words = shlex.split(refusal("-m", fork, "--port", 0).split("`")[1])
    assert (command, words[1]) == ("quantize", "my model-Q4_K_M.gguf")
    run(*words)
    run(fork, "exact.gguf", "F32")
    stored, exact = (dict(t[::3] for t in tensors(tmp_path / f)) for f in (fork, "exact.gguf"))
    name = "blk.0.ffn_up.weight"
    assert exact[name] == tq3.dequantize(stored[name]).tobytes()

    def logits(path):
        settings, shape = Settings(device="none", threads=1), ContextShape(256, 1, 16)
        with Model(path, settings) as model, Context(model, settings, shape) as context:
            return checkup.read(context, 16, 2).batched.ravel()

    assert np.corrcoef(logits(words[1]), logits("exact.gguf"))[0, 1] > 0.95


def test_another_forks_type_46_is_not_misread(dense_model, tmp_path):
    fork = with_tq3(dense_model, tmp_path / "fork.gguf", block_bytes=20)
    with pytest.raises(StartupError, match="not TQ3_4S, by its size"):
        run(fork, tmp_path / "out.gguf", "Q8_0")
