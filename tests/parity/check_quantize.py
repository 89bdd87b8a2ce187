"""`slotwise quantize` against llama-quantize, on SmolLM2-135M."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.models.test_quantize import run, tensors
from tests.support.imatrix import write_imatrix

BACKEND = Path(__file__).parents[2] / "scripts" / "backend.py"


@pytest.fixture(scope="module")
def llama_quantize():
    return subprocess.check_output([sys.executable, BACKEND, "llama-quantize"], text=True).strip()


@pytest.mark.parametrize(
    "line",
    [
        "Q4_K_M",
        "MXFP4_MOE",
        "--imatrix imatrix.gguf --tensor-type ATTN_V=q8_0 --token-embedding-type f16 Q3_K_S",
        "--imatrix imatrix.dat --pure Q4_0",
    ],
)
def test_the_tensors_are_identical(llama_quantize, smol_model, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    for name in "imatrix.gguf", "imatrix.dat":
        write_imatrix(tmp_path / name, smol_model)
    *flags, kind = ["--allow-requantize", *line.split()]
    run(*flags, smol_model, "ours.gguf", kind)
    command = [llama_quantize, *flags, smol_model, "theirs.gguf", kind]
    subprocess.run(command, check=True, capture_output=True)
    assert tensors(tmp_path / "ours.gguf") == tensors(tmp_path / "theirs.gguf")
