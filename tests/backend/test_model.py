import os
import struct

import llama_cpp
import numpy as np
import pytest

from slotwise.backend import devices, library
from slotwise.backend.context import Context, ContextShape
from slotwise.backend.devices import Device
from slotwise.backend.model import Model
from slotwise.backend.vocabulary import Vocabulary
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from slotwise.models import checkup
from slotwise.models.drafters import DrafterFile
from slotwise.models.header import read_header
from slotwise.models.layout import draft_settings

ON_CPU = Settings(device="none", threads=1)


def test_facts(hybrid_model, swa_model):
    with Model(hybrid_model, ON_CPU, load_mtp=True) as hybrid, Model(swa_model, ON_CPU) as sliding:
        assert (hybrid.is_recurrent, hybrid.n_mtp_layers, hybrid.n_swa) == (True, 1, 0)
        assert (sliding.is_recurrent, sliding.n_mtp_layers, sliding.n_swa) == (False, 0, 32)
        assert hybrid.size_bytes == 4 * hybrid.n_params
        assert hybrid.devices == ["CPU"]


@pytest.mark.parametrize(
    ("given", "mapped"),
    [
        ({}, True),
        ({"mmap": False}, False),
        ({"mlock": True}, True),
        ({"mlock": True, "mmap": False}, False),
        ({"load_mode": "none", "mmap": True}, False),
    ],
)
def test_load_modes(dense_model, given, mapped):
    with Model(dense_model, ON_CPU.model_copy(update=given)) as model:
        assert model.transcript.mentions("CPU_Mapped model buffer") == mapped
        assert model.mapped_bytes / model.size_bytes == pytest.approx(int(mapped), abs=0.01)


def test_overrides_reach_the_model_and_not_its_draft(dense_model):
    settings = Settings(override_kv="llama.context_length=int:77")
    own = draft_settings(settings, DrafterFile("model", dense_model))
    with Model(dense_model, settings) as model, Model(dense_model, own) as draft:
        assert (model.n_ctx_train, draft.n_ctx_train) == (77, 32768)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"device": "CUDA9"}, "there is no device CUDA9; choose from .*none"),
        ({"override_tensor": "exps=CUDA9"}, "CUDA9 is not in use; choose from CPU"),
        ({"override_tensor": "(=CPU"}, "cannot load"),
    ],
)
def test_bad_placement_is_named(dense_model, given, message):
    with pytest.raises(StartupError, match=message):
        Model(dense_model, Settings(**given))


def test_each_card_is_chosen_once_and_integrated_ones_last():
    cuda = Device("CUDA0", "", "CUDA", 1, 1, bus_id="0000:01:00.0")
    same = Device("Vulkan0", "", "Vulkan", 1, 1, bus_id="0000:01:00.0")
    other = Device("Vulkan1", "", "Vulkan", 1, 1, bus_id="0000:02:00.0")
    small = Device("Vulkan2", "", "Vulkan", 1, 1, integrated=True)
    remote = Device("RPC0", "", "RPC", 1, 1)
    found = [cuda, same, other, small, remote]
    assert devices.choose_from(found, Settings()) == [remote, cuda, other]
    assert devices.choose_from([small, remote], Settings()) == [remote, small]
    assert devices.choose_from(found, Settings(device="vulkan2,CUDA0")) == [small, cuda]
    assert devices.choose_from(found, Settings(split_mode="none", main_gpu=2)) == [other]
    with pytest.raises(StartupError, match="--main-gpu 3"):
        devices.choose_from(found, Settings(split_mode="none", main_gpu=3))


@pytest.mark.parametrize(("kind", "name"), [(46, "TQ3_4S"), (144, "ik_llama"), (999, "type 999")])
def test_a_forks_tensor_type_is_refused_by_name(dense_model, tmp_path, kind, name):
    data = bytearray(dense_model.read_bytes())
    tensor = b"blk.0.ffn_up.weight"
    struct.pack_into("<I", data, data.index(tensor) + len(tensor) + 4 + 2 * 8, kind)
    (path := tmp_path / "fork.gguf").write_bytes(data)
    for load in (Vocabulary.load, lambda path: Model(path, ON_CPU)):
        with pytest.raises(StartupError, match=f"ffn_up.*{name}.*LLAMA_CPP_LIB_PATH"):
            load(path)


@pytest.mark.parametrize("kind", [39, 40], ids=["MXFP4", "NVFP4"])
def test_four_bit_floats_run(moe_model, tmp_path, kind):
    library.start()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, 1
    params.tt_overrides = (llama_cpp.llama_model_tensor_override * 2)((b"exps", kind))
    path = tmp_path / "fp4.gguf"
    assert not llama_cpp.llama_model_quantize(*map(os.fsencode, [moe_model, path]), params)
    assert kind in {tensor.type for tensor in read_header(path).tensors}

    def logits(file):
        with (
            Model(file, ON_CPU) as model,
            Context(model, ON_CPU, ContextShape(256, 1, 16)) as context,
        ):
            return checkup.read(context, 16, 2).batched.ravel()

    assert np.corrcoef(logits(moe_model), logits(path))[0, 1] > 0.95


def test_a_model_is_described_by_its_real_size(smol_model):
    with Model(smol_model, ON_CPU) as model:
        assert model.description == "llama 135M Q8_0"


@pytest.mark.parametrize(
    ("asked", "cache_type", "used"),
    [("auto", "f16", True), ("auto", "q8_0", True), ("on", "f16", True), ("off", "f16", False)],
)
def test_flash_attention_is_known_however_it_was_chosen(hybrid_model, asked, cache_type, used):
    settings = ON_CPU.model_copy(update={"flash_attn": asked, "cache_type_v": cache_type})
    with (
        Model(hybrid_model, settings) as model,
        Context(model, settings, ContextShape(256, 1, 1)) as context,
    ):
        assert context.flash_attention == used
