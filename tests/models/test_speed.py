import pytest

from slotwise.backend.context import Context, ContextShape
from slotwise.backend.model import Model
from slotwise.core.settings import Settings
from slotwise.models.speed import every_test, measure, work


class Watched(Context):
    """Keeps what each pass was given."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.passes = []

    def decode(self, items):
        self.passes += [(it.position, len(it.tokens)) for it in items if it.seq_id == 0]
        return super().decode(items)


@pytest.mark.parametrize("name", ["dense_model", "hybrid_model", "swa_model"])
def test_each_repetition_starts_at_its_depth_which_is_computed_once(name, request):
    settings = Settings(threads=1, batch_size=128, device="none")
    tests, counted = every_test([150], [0, 2], [200, 0]), []
    with (
        Model(request.getfixturevalue(name), settings) as model,
        Watched(model, settings, ContextShape(512, 2, 1)) as context,
    ):
        results = list(measure(context, tests, 2, True, counted.append))

    def at(depth):
        prompt, generation = [(depth, 128), (depth + 128, 22)], [(depth, 1), (depth + 1, 1)]
        return 3 * prompt + generation[:1] + 2 * generation

    assert context.passes == [*at(0), (0, 128), (128, 72), *at(200)]
    assert [str(test) for test, _ in results] == ["pp150", "tg2", "pp150 @ d200", "tg2 @ d200"]
    assert [len(rates) for _, rates in results] == [2] * 4
    assert sum(counted) == work(tests, 2, True)
