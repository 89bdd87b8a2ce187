"""Pooling, packing and splitting, on chat models of each kind of memory."""

from contextlib import closing

import numpy as np
import pytest

from slotwise.backend.model import Model
from slotwise.core.settings import Settings
from slotwise.engine.embedding import Embedder

INPUTS = [np.random.default_rng(n).integers(32, 127, n).tolist() for n in (5, 1, 20, 150, 7)]
POOLED = {"mean": lambda rows: rows.mean(0), "cls": lambda rows: rows[0], "last": lambda r: r[-1]}


def embedder(model, pooling):
    settings = Settings(pooling=pooling, ctx_size=256, ubatch_size=32, threads=1)
    return closing(Embedder(model, settings))


@pytest.mark.parametrize("name", ["dense_model", "hybrid_model", "swa_model"])
def test_a_pooled_batch_equals_each_input_s_own_rows_pooled(request, name):
    with Model(request.getfixturevalue(name), Settings()) as model:
        with embedder(model, "none") as plain:
            alone = [plain.embed([tokens])[0] for tokens in INPUTS]
            for together, rows in zip(plain.embed(INPUTS), alone, strict=True):
                np.testing.assert_allclose(together, rows, atol=0.02)
        assert [len(rows) for rows in alone] == [len(tokens) for tokens in INPUTS]
        for pooling, pool in POOLED.items():
            with embedder(model, pooling) as pooled:
                found = np.concatenate(pooled.embed(INPUTS))
            np.testing.assert_allclose(found, [pool(rows) for rows in alone], atol=0.02)


@pytest.mark.parametrize("inputs", [[[]], [[1] * 257], [[1], [10**6]], [[-1]]])
def test_what_would_abort_llama_cpp_is_refused(dense_model, inputs):
    with Model(dense_model, Settings()) as model, embedder(model, "mean") as each:
        with pytest.raises(ValueError, match="token"):
            each.embed(inputs)
        assert len(each.embed([[1] * 256])) == 1
