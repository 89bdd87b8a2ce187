"""The changes that are made to llama.cpp's source before it is compiled."""

import importlib
from pathlib import Path

import numpy as np
import pytest

from slotwise.backend.context import BatchItem, Context, ContextShape
from slotwise.backend.model import Model
from slotwise.core.settings import Settings
from tests.support.engine import EXACT


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return importlib.import_module("backend")


def test_the_source_is_patched(backend, llama_source):
    for patch in backend.patches.ALL:
        assert patch.new in (llama_source / patch.file).read_text(encoding="utf-8")


@pytest.mark.parametrize("text", ["b = 1;", "a = 1; a = 1;"])
def test_a_patch_must_fit_in_one_place(backend, tmp_path, text):
    (file := tmp_path / "kernel.cpp").write_text(text)
    with pytest.raises(SystemExit, match=r"kernel\.cpp must hold `a = 1;` once"):
        backend.patches.Patch(file.name, "a = 1;", "a = 2;").apply(tmp_path)
    assert file.read_text() == text


def test_a_build_with_other_patches_is_not_reused(backend, monkeypatch):
    before = backend.fingerprint([])
    monkeypatch.setattr(backend.patches, "ALL", [])
    assert backend.fingerprint([]) != before


@pytest.mark.parametrize("lengths", [[64], [65], [200], [70, 70], [130, 3]])
@pytest.mark.parametrize("threads", [1, 2])
def test_attention_by_tiles_equals_plain_attention(dense_model, lengths, threads):
    random = np.random.default_rng(0)
    pieces = [
        BatchItem(i, 0, random.integers(0, 256, n).tolist(), n) for i, n in enumerate(lengths)
    ]

    def logits(flash_attn):
        settings = Settings(device="none", threads=threads, **EXACT | {"flash_attn": flash_attn})
        with (
            Model(dense_model, settings) as model,
            Context(model, settings, ContextShape(512, sequences=2, outputs=256)) as context,
        ):
            return context.decode(pieces).copy()

    np.testing.assert_allclose(logits("on"), logits("off"), atol=0.01)
