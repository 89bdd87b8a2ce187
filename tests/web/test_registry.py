"""Who is in memory when. The workers are stand-ins, so that the test decides what fits."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from slotwise.core.catalogue import ModelSpec
from slotwise.core.errors import RequestError, StartupError
from slotwise.core.settings import Settings
from slotwise.web import registry as module
from slotwise.web.registry import Registry
from tests.support.adapters import write_adapter
from tests.support.random_models import write_dense


class Machine:
    """A GPU of 10 units, and models that each take some of it or none."""

    def __init__(self, sizes, most=0, **settings):
        self.sizes, self.most, self.held = sizes, most, {}
        specs = [ModelSpec(name, Settings(alias=name, **settings)) for name in sizes]
        self.registry = Registry(Settings(models_max=most), lambda: specs)
        for model in self.registry.models.values():
            model.path, model.engine = "somewhere", Engine(self, model)

    async def use(self, name, work=None):
        with self.registry.lease(self.registry.models[name]) as lease:
            await asyncio.shield(lease)
            await (work or asyncio.sleep(0))
            assert name in self.held


class Engine:
    pending, file = 0, None

    def __init__(self, machine, model):
        self._machine, self._model, self._size = machine, model, machine.sizes[model.name]
        devices = ("GPU",) if self._size else ("CPU",)
        self.served = SimpleNamespace(devices=devices, mapped_bytes=0, n_ctx=1)

    async def start(self, settings, path, make_room):
        machine = self._machine

        async def lacking(reserved):
            if self._size is None:
                raise StartupError("it is broken")
            return ["GPU"] if sum(machine.held.values()) + self._size > 10 else []

        await make_room(lacking)
        assert not await lacking(0) and len(machine.held) < (machine.most or 99)
        await asyncio.sleep(0)
        machine.held[self._model.name], self.failure = self._size, asyncio.Future()

    async def stop(self, reason):
        await asyncio.sleep(0)
        del self._machine.held[self._model.name]

    def share_ram(self, shares):
        pass


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(module, "_PATIENCE", 0.01)


def run(test):
    asyncio.run(asyncio.wait_for(test(), 60))


def test_only_as_many_leave_as_must_and_only_from_the_place_that_is_full():
    async def test():
        machine = Machine({"cpu": 0, "a": 3, "b": 3, "c": 3, "large": 6})
        for name in "cpu", "a", "b", "c", "a", "large":
            await machine.use(name)
        assert machine.held.keys() == {"cpu", "a", "large"}

    run(test)


def test_a_model_that_is_never_idle_is_drained_and_then_gets_its_turn_again():
    async def test():
        machine, ends, order = Machine({"a": 1, "b": 1}, most=1), asyncio.Event(), []

        async def note(name):
            order.append(name)

        first = asyncio.create_task(machine.use("a", ends.wait()))
        await machine.registry.until(lambda: machine.held)
        other = asyncio.create_task(machine.use("b", note("b")))
        await asyncio.sleep(0.1)
        later = asyncio.create_task(machine.use("a", note("a")))
        await asyncio.sleep(0.05)
        assert not order and "a" in machine.held
        ends.set()
        await asyncio.gather(first, other, later)
        assert order == ["b", "a"]

    run(test)


def test_a_model_that_will_not_stay_up_leaves_and_is_tried_again():
    async def test():
        machine = Machine({"a": 1, "b": 1})
        await machine.use("a"), await machine.use("b")
        model = machine.registry.models["a"]
        model.engine.failure.set_result("it died")
        await machine.registry.until(lambda: "a" not in machine.held)
        assert (model.status, model.failure, list(machine.held)) == ("unloaded", "it died", ["b"])
        await machine.use("a")
        assert model.failure is None

    run(test)


def test_a_request_that_a_reload_overtakes_does_not_load_the_old_model():
    async def test():
        specs = [ModelSpec("a", Settings(alias="a"))]
        registry = Registry(Settings(), lambda: specs)
        found = registry.find("a")
        specs[0] = ModelSpec("a", Settings(alias="a", ctx_size=64))
        await registry.reload()
        with pytest.raises(RequestError, match="a has changed"), registry.lease(found):
            pass

    run(test)


def test_a_request_without_a_name_passes_over_files_that_are_no_models(tmp_path):
    whole = write_dense(tmp_path / "whole.gguf")
    adapter, half = write_adapter(tmp_path / "adapter.gguf", whole), tmp_path / "half.gguf"
    half.write_bytes(whole.read_bytes()[:9999])
    files = adapter, half, whole
    specs = [ModelSpec(it.stem, Settings(model=it), "models_dir") for it in files]
    registry = Registry(Settings(), lambda: specs)
    assert registry.find(None).name == "whole"
    half.write_bytes(whole.read_bytes())
    asyncio.run(registry.reload())
    assert registry.find(None).name == "half"


@pytest.mark.parametrize("seed", range(5))
def test_in_any_order_all_are_served_within_the_limits(seed):
    async def test():
        rng = random.Random(seed)
        machine = Machine({"a": 6, "b": 6, "c": 3, "d": 0, "broken": None}, most=rng.choice([1, 2]))

        async def work():
            await asyncio.sleep(rng.random() / 200)

        async def client():
            for _ in range(20):
                name = rng.choice(list(machine.sizes))
                request = asyncio.create_task(machine.use(name, asyncio.create_task(work())))
                if rng.random() < 0.2:
                    await work()
                    request.cancel()
                (outcome,) = await asyncio.gather(request, return_exceptions=True)
                expected = RequestError if name == "broken" else type(None)
                assert isinstance(outcome, expected | asyncio.CancelledError), outcome

        await asyncio.gather(*(client() for _ in range(6)))
        assert not any(it.failure for it in machine.registry.models.values() if it.name != "broken")
        await machine.registry.stop()
        assert not machine.held

    run(test)
