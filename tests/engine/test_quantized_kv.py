"""CUDA reads a quantized KV cache directly only in narrow batches. The CPU poses as CUDA here."""

import random

import pytest

from slotwise.backend import library
from slotwise.backend.model import Model
from slotwise.decoding.costs import CostModel
from tests.support.engine import Rig, job, text

Q8 = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}


@pytest.fixture(autouse=True)
def on_cuda(monkeypatch):
    monkeypatch.delenv("LLAMA_KV_ROWS_DISABLE", raising=False)
    monkeypatch.setattr(Model, "on_cuda", True)


@pytest.mark.parametrize(
    ("settings", "row_lists", "warns"),
    [
        ({}, True, False),
        (Q8, False, False),
        (Q8 | {"spec_type": ("draft-mtp",)}, True, False),
        (Q8 | {"spec_type": ("draft-mtp",), "spec_draft_n_max": 1}, False, False),
        (Q8 | {"cache_type_v": "q4_0"}, True, True),
        ({"cache_type_k": "bf16", "cache_type_v": "bf16"}, True, True),
    ],
    ids=str,
)
def test_row_lists_are_given_up_only_for_direct_reads(
    hybrid_model, caplog, settings, row_lists, warns
):
    with Rig(hybrid_model, **settings) as rig:
        assert rig.loaded.context.row_lists == row_lists
        assert rig.loaded.speculator.drafter._context.row_lists  # whose cache is f16
    assert ("to f16 for every token" in caplog.text) == warns


def test_a_kernels_own_warning_is_logged_once(caplog):
    line = b"no FlashAttention vector kernel compiled, converting K and V to f16 instead (slow).\n"
    for _ in range(3):
        library._on_log(3, line, None)
    assert [record.levelname for record in caplog.records] == ["WARNING"]


@pytest.mark.parametrize(("direct", "conversion"), [(2, 0.03), (1, 0.06), (2, 0.001)])
def test_streams_draft_only_where_converting_pays(hybrid_model, monkeypatch, direct, conversion):
    def seconds(width):
        return 0.006 + 0.0003 * width + conversion * (width > direct)

    observe, widths = CostModel.observe, []

    def observe_assumed(self, width, _, shape=None):
        if self.converts:
            widths.append(width)
        observe(self, width, seconds(width) if self.converts else 0.0005, shape)

    def decoding_seconds(spec_type):
        rng = random.Random(1)
        with Rig(hybrid_model, spec_type=(spec_type,), ctx_size=4096, parallel=4, **Q8) as rig:
            widths.clear()
            outcomes = rig.together([job(text(rng, 70), 400) for _ in range(4)])
        assert [len(it.tokens) for it in outcomes] == [400] * 4
        return sum(seconds(width) for width in widths if width < 64)

    monkeypatch.setattr(CostModel, "observe", observe_assumed)
    most = 0.8 if conversion < seconds(1) else 1.1
    assert decoding_seconds("auto") < most * decoding_seconds("none")
