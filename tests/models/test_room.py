"""Whether a model fits beside others, by the planner's figures."""

import pytest

from slotwise.core.settings import Settings
from slotwise.models.plan import machine, room
from tests.support.rerankers import CrossEncoder

MIB = 2**20


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    monkeypatch.setattr(machine, "system_memory", lambda: (1024 * MIB, 2048 * MIB))


@pytest.mark.parametrize(
    ("settings", "reserved", "lacking"),
    [
        ({}, 0, []),
        ({}, 1000, ["RAM"]),
        ({"ctx_size": 256}, 1000, []),
        ({"ctx_size": 2**20}, 0, ["RAM"]),
        ({"ctx_size": 2**20, "fit": "off"}, 0, []),
    ],
)
def test_the_context_and_others_mapped_weights_count(dense_model, settings, reserved, lacking):
    assert room.lacking(Settings(device="none", **settings), dense_model, reserved * MIB) == lacking


def test_an_encoder_is_planned_for_its_longest_input(tmp_path):
    path = CrossEncoder().write(tmp_path / "bert.gguf")
    settings = Settings(device="none", embeddings=True, ctx_size=2**20)
    assert [room.lacking(settings, path, it * MIB) for it in (1000, 1024)] == [[], ["RAM"]]
