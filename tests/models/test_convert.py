import llama_cpp
import numpy as np
import pytest

from slotwise.core.errors import StartupError
from slotwise.models.convert import convert
from tests.models.checkpoints import reference_logits, write_checkpoint

PLAIN = 500.0 ** (-np.arange(16) / 16)
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def llama_3(frequency):
    """Meta's rule, by wavelength."""
    wavelength = 2 * np.pi / frequency
    if wavelength < 64 / 4:
        return frequency
    if wavelength > 64 / 1:
        return frequency / 8
    smooth = (64 / wavelength - 1) / (4 - 1)
    return (1 - smooth) * frequency / 8 + smooth * frequency


@pytest.mark.parametrize(
    ("dtype", "config", "frequencies"),
    [
        ("bfloat16", {"rope_scaling": None}, PLAIN),
        ("float16", {"rope_scaling": {"type": "linear", "factor": 4.0}}, PLAIN / 4),
        ("float32", {"rope_scaling": LLAMA_3}, [llama_3(f) for f in PLAIN]),
        ("float32", {"rope_theta": None, "rope_parameters": {"rope_theta": 500.0}}, PLAIN),
    ],
)
def test_the_gguf_computes_what_the_checkpoint_does(tmp_path, dtype, config, frequencies):
    weights = write_checkpoint(tmp_path, dtype, **config)
    path = convert(tmp_path, tmp_path / "m.gguf")
    tokens = list(range(40, 140))
    model = llama_cpp.Llama(
        str(path), n_ctx=128, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False
    )
    model.eval(tokens)
    logits = model.scores[len(tokens) - 1]
    assert np.abs(logits - reference_logits(weights, tokens, frequencies)).max() < 0.3  # Q8_0
    assert np.abs(logits - reference_logits(weights, tokens, PLAIN / 2)).max() > 1


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"architectures": ["Qwen3ForCausalLM"]}, "its architecture is Qwen3ForCausalLM"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "its RoPE scaling is dynamic"),
        ({"rms_norm_eps": None}, "'rms_norm_eps' is missing"),
    ],
)
def test_what_cannot_be_converted_says_why_and_what_to_do(tmp_path, config, reason):
    write_checkpoint(tmp_path, **config)
    with pytest.raises(StartupError, match=f"{reason}.*convert_hf_to_gguf.py"):
        convert(tmp_path, tmp_path / "m.gguf")


@pytest.mark.parametrize("harm", [lambda p: p.unlink(), lambda p: p.write_bytes(b"\xff" * 9), None])
def test_a_damaged_checkpoint_leaves_no_model_behind(tmp_path, harm):
    write_checkpoint(tmp_path)
    shard = tmp_path / "model-00002-of-00002.safetensors"
    harm(shard) if harm else shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(StartupError, match="cannot be converted"):
        convert(tmp_path, tmp_path / "out" / "m.gguf")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["m.lock"]
