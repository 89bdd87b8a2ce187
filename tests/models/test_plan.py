import json
import logging

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from slotwise.cli.commands import plan as command
from slotwise.cli.parse import parse
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from slotwise.models.plan import fit, report, search
from slotwise.models.plan.estimate import Estimator
from slotwise.models.plan.extras import extras
from slotwise.models.plan.layers import balance
from slotwise.models.plan.machine import Machine, imagined_gpus, system_memory
from tests.support.devices import allocation, assert_as_planned
from tests.support.random_models import QWEN_SHAPES, write_hollow

KIB, MIB, GIB = 2**10, 2**20, 2**30


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weightless")
    return {name: write_hollow(folder / f"{name}.gguf", name) for name in QWEN_SHAPES}


def machine(*vram, ram=64, integrated=False):
    gpus = imagined_gpus([int(size * GIB) for size in vram], integrated=integrated)
    return Machine(gpus, int(ram * GIB), int(ram * GIB))


def fitted(path, on, **given):
    settings = Settings(**given)
    with Estimator(settings, path, on) as estimator:
        return search.fitted(settings, estimator)


@pytest.fixture
def pretend(monkeypatch):
    return lambda on: monkeypatch.setattr(Machine, "here", lambda *_: on)


@pytest.mark.parametrize("model", ["hybrid_model", "moe_model", "dense_model", "swa_model"])
@pytest.mark.parametrize("flags", ["-c 4096", "-c 8192 -np 2 -ctk q8_0 -ctv q8_0 --spec-type none"])
def test_plan_is_what_gets_allocated(request, model, flags):
    assert_as_planned(allocation("-m", request.getfixturevalue(model), *flags.split()))


@pytest.mark.parametrize(
    ("name", "checkpoint", "f16", "q8_0", "mtp"),
    [("9b", 52_690_944, 32, 17, 4), ("35b", 65_863_680, 20, 10.625, 2)],
)
def test_sizes_of_the_real_architectures(weightless, name, checkpoint, f16, q8_0, mtp):
    plain = fitted(weightless[name], machine(), ctx_size=32768)
    small = fitted(
        weightless[name], machine(), ctx_size=32768, cache_type_k="q8_0", cache_type_v="q8_0"
    )
    assert plain.checkpoint == pytest.approx(checkpoint, rel=1e-4)
    assert plain.parts["KV cache"].total() == 32768 * f16 * KIB
    assert small.parts["KV cache"].total() == 32768 * q8_0 * KIB
    assert plain.parts["MTP context"].total() == 32768 * mtp * KIB
    states = plain.parts["recurrent state"].total() / checkpoint
    assert states == pytest.approx(6 * (1 + 3), rel=1e-4)  # ids, times one and three rollbacks


def test_context_shrinks_then_experts_move_then_layers(weightless):
    def choice(vram):
        usage = fitted(weightless["35b"], machine(vram))
        assert usage.total["GPU0"] <= (vram - 1) * GIB
        return usage.n_ctx, usage.settings.n_cpu_moe, usage.settings.n_gpu_layers

    assert choice(48) == (262144, 0, None)
    context, experts, layers = choice(24)
    assert 32768 < context < 262144 and (experts, layers) == (0, None)
    context, experts, layers = choice(16)
    assert context == 131072 and 0 < experts < 40 and layers is None
    context, experts, layers = choice(2)
    assert context == 8192 and experts == 41 and 0 < layers < 41


def test_no_more_experts_move_than_must(weightless):
    chosen = fitted(weightless["35b"], machine(16), ctx_size=131072).settings
    given = {"ctx_size": 131072, "ubatch_size": chosen.ubatch_size, "n_gpu_layers": -1}
    fewer = fitted(
        weightless["35b"], machine(16), n_cpu_moe=chosen.n_cpu_moe - 1, parallel=4, **given
    )
    assert fewer.total["GPU0"] > 15 * GIB


def test_passes_widen_unless_that_costs_context(weightless):
    def width(vram, **given):
        return fitted(weightless["35b"], machine(vram), **given).settings.n_ubatch

    assert (width(48), width(24), width(16)) == (2048, 512, 2048)  # at 16, experts are on the CPU
    assert width(48, ctx_size=8192) == width(48, ubatch_size=512) == 512
    assert width(48, device=("none",)) == 512


def test_unasked_slots_and_head_go_before_the_context_that_agents_need(weightless):
    def choice(vram, **given):
        settings = fitted(weightless["27b"], machine(vram), **given).settings
        assert settings.n_gpu_layers is None
        return settings.ctx_size // KIB, settings.parallel, settings.spec_type != search.WITHOUT_MTP

    context, slots, head = choice(32)
    assert 128 < context < 256 and (slots, head) == (None, True)
    assert choice(26) == (128, 2, True)
    context, slots, head = choice(24.2)
    assert context > 128 and (slots, head) == (None, False)  # it gets back what the head took
    context, slots, head = choice(20)
    assert 32 < context < 128 and (slots, head) == (1, False)
    asked, slots, head = choice(20, parallel=4, spec_type=("draft-mtp",))
    assert asked < context and (slots, head) == (4, True)


def test_experts_on_the_cpu_are_pinned_where_ram_allows(weightless):
    def mode(on, **given):
        return fitted(weightless["35b"], on, **given).settings.load_mode

    assert mode(machine(16, ram=32)) == mode(machine(48), cpu_moe=True) == "none"
    assert mode(machine(8, ram=16)) is mode(machine(48)) is mode(machine(16), mmap=True) is None


def test_the_16_gb_preset_fills_the_card(weightless):
    settings = parse(Settings, ["--preset", "qwen3.6-35b-a3b-16gb"], {}).settings
    with Estimator(settings, weightless["35b"], machine(16, ram=32)) as estimator:
        usage = search.fitted(settings, estimator)
    assert 14.5 * GIB < usage.total["GPU0"] <= 15 * GIB and not report.cautions(usage)
    assert (usage.settings.n_ubatch, usage.settings.load_mode) == (2048, "none")
    (caution,) = report.cautions(fitted(weightless["35b"], machine(16), cpu_moe=True))
    assert "stays unused while experts are on the CPU" in caution


def test_the_expert_cache_takes_the_place_of_experts(weightless):
    plain = fitted(weightless["35b"], machine(16))
    cached = fitted(weightless["35b"], machine(16), moe_cache_mib=4096)
    assert cached.parts["expert cache"] == {"GPU0": 4 * GIB} and cached.total["GPU0"] <= 15 * GIB
    assert cached.settings.n_cpu_moe - plain.settings.n_cpu_moe in (9, 10)  # of 432 MiB each
    assert not fitted(weightless["35b"], machine(48), moe_cache_mib=4096).parts["expert cache"]


def test_a_quantised_cache_is_planned_with_room_for_one_layer_in_f16(weightless):
    given = {"ctx_size": 131072, "ubatch_size": 512, "spec_type": ("none",)}
    plain = fitted(weightless["9b"], machine(48), **given)
    small = fitted(weightless["9b"], machine(48), cache_type_k="q8_0", cache_type_v="q8_0", **given)
    more = small.parts["compute"]["GPU0"] - plain.parts["compute"]["GPU0"]
    assert more == pytest.approx(131072 * 4 * KIB, rel=0.05)


def test_the_plan_says_what_it_takes_beyond_llama_server(weightless):
    def beyond(**given):
        settings = Settings(ctx_size=32768, **given)
        with Estimator(settings, weightless["27b"], machine(48)) as estimator:
            usage = search.fitted(settings, estimator)
            return [
                (it.buys, it.size / usage.checkpoint) for it in extras(settings, usage, estimator)
            ]

    wide, drafts, spares = beyond()
    assert "-ub 512" in wide[0] and "--spec-type none" in drafts[0] and drafts[1] > 6 * 3 + 5
    assert spares[1] == pytest.approx(2, abs=0.05)  # states
    (spares,) = beyond(parallel=1, ubatch_size=512, spec_type=("draft-mtp",))
    assert spares[1] == pytest.approx(2 * (1 + 3), abs=0.05)


def test_several_gpus_keep_narrow_passes_for_their_pipeline(weightless):
    assert fitted(weightless["9b"], machine(24, 24)).settings.n_ubatch == 512


def test_a_pipeline_that_a_drafter_drains_gets_longer_batches(weightless):
    def batch(*cards, **flags):
        return fitted(weightless["9b"], machine(*cards), **flags).settings.n_batch

    assert [batch(24), batch(24, 24), batch(24, 24, 24, 24)] == [2048, 4096, 12288]
    assert batch(24, 24, spec_type=("none",)) == batch(24, 24, batch_size=2048) == 2048
    assert batch(24, 24, n_gpu_layers=20) == batch(24, 24, kv_offload=False) == 2048


def test_several_gpus_are_filled_by_bytes(weightless):
    usage = fitted(weightless["35b"], machine(8, 6))
    assert usage.settings.n_cpu_moe and usage.settings.n_gpu_layers is None
    assert 6 * GIB < usage.total["GPU0"] <= 7 * GIB
    assert 4 * GIB < usage.total["GPU1"] <= 5 * GIB


@hypothesis_settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(1, 99)), st.lists(st.integers(1, 999), min_size=2, max_size=4))
def test_balance_is_within_one_layer_of_fair(sizes, room):
    counts = balance(sizes, room)
    assert sum(counts) == len(sizes)
    for index, count in enumerate(counts):
        held = sum(sizes[sum(counts[:index]) :][:count])
        assert abs(held - sum(sizes) * room[index] / sum(room)) <= max(sizes, default=0)


def test_shared_memory_is_counted_once(weightless):
    assert fitted(weightless["35b"], machine(26, ram=26)).n_ctx > 200_000
    shared = fitted(weightless["35b"], machine(26, ram=26, integrated=True))
    assert shared.n_ctx < 150_000 and shared.settings.n_cpu_moe == 0
    assert shared.total.total() + shared.spare_ram == 26 * GIB


def test_a_full_gpu_is_given_up_with_a_warning(weightless, pretend, caplog):
    pretend(machine(0.5))
    with caplog.at_level(logging.WARNING):
        assert fit(Settings(), weightless["9b"]).device == ("none",)
    assert "-dev none" in caplog.text


def test_a_margin_out_of_reach_costs_a_warning_and_not_the_context(weightless, pretend, caplog):
    pretend(machine(16))
    fit(Settings(n_gpu_layers=99), weightless["9b"])
    assert "stays free" not in caplog.text
    pretend(machine(4.75))
    assert fit(Settings(n_gpu_layers=99), weightless["9b"]).ctx_size == 4096
    assert "MiB stays free on GPU0, less than --fit-target" in caplog.text


def test_refusal_has_the_numbers_and_flags_that_fit(weightless, pretend):
    pretend(machine(8))
    impossible = Settings(ctx_size=262144, n_gpu_layers=-1)
    reason = r"needs 1\d\.\d\d GiB in GPU0, which has 8.00 GiB.*fits is `-c (\d+) -np 1 -ngl all "
    with pytest.raises(StartupError, match=reason) as refusal:
        fit(impossible, weightless["9b"])
    offered = int(str(refusal.value).split("`-c ")[2].split()[0])
    assert fit(Settings(ctx_size=offered, n_gpu_layers=-1), weightless["9b"]).ctx_size == offered
    assert fit(impossible.model_copy(update={"fit": "off"}), weightless["9b"]).ctx_size == 262144


def test_mapped_weights_may_exceed_ram_and_others_may_not(weightless, pretend, caplog):
    pretend(machine(ram=12))
    assert fit(Settings(), weightless["35b"]).ctx_size >= 8192
    assert "will be slow" in caplog.text
    with pytest.raises(StartupError, match=r"in RAM, which has 12\.00 GiB"):
        fit(Settings(mmap=False), weightless["35b"])


def test_a_draft_model_is_counted(dense_model, draft_model):
    usage = fitted(dense_model, machine(8), spec_draft_model=draft_model, spec_draft_ngl=0)
    assert usage.parts["draft model"]["RAM"] > draft_model.stat().st_size


def test_a_container_limit_caps_the_ram(tmp_path):
    (tmp_path / "memory.max").write_text(f"{100 * MIB}\n")
    (tmp_path / "memory.stat").write_text(f"anon {30 * MIB}\nfile {60 * MIB}\n")
    assert system_memory(tmp_path) == (70 * MIB, 100 * MIB)
    (tmp_path / "memory.max").write_text("max\n")
    assert system_memory(tmp_path)[1] > 100 * MIB


def test_command_prints_json_and_tables(moe_model, capsys, monkeypatch):
    monkeypatch.setattr("slotwise.core.logs.configure", lambda **_: None)
    words = ["-m", str(moe_model), "--vram", "16G,8g", "--ram", "64GiB", "--cpu-moe"]
    assert command.run([*words, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["free"] == {"GPU0": 16 * GIB, "GPU1": 8 * GIB, "RAM": 64 * GIB}
    assert plan["total"]["RAM"] == sum(part["RAM"] for part in plan["memory"].values())
    assert len(plan["options"]) == 7 * 3
    assert command.run([*words, "--ram", "0.01M"]) == 1
    assert "does not fit" in capsys.readouterr().out
    for size in ["16", "0G", "-1G", "nanG"]:
        with pytest.raises(StartupError, match="--vram"):
            command.run([*words, f"--vram={size}"])
