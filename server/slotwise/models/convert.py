"""Turn a Llama-architecture checkpoint into a Q8_0 GGUF, one tensor at a time, without torch."""

import fcntl
import functools
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from slotwise.core.errors import StartupError
from slotwise.core.messages import Json
from slotwise.models.convert_tokenizer import add_tokenizer

ADVICE = (
    "name a repository that has this model as GGUF (usually MODEL-GGUF), or convert it with "
    "llama.cpp's convert_hf_to_gguf.py and pass the result to -m"
)
Floats = NDArray[np.float32]


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    read: Callable[[], Floats]

    @property
    def type(self) -> GGMLQuantizationType:
        if len(self.shape) == 1:
            return GGMLQuantizationType.F32
        fills_blocks = self.shape[-1] % 32 == 0  # a Q8_0 block holds 32 weights
        return GGMLQuantizationType.Q8_0 if fills_blocks else GGMLQuantizationType.F16


def check_config(path: Path, name: str) -> None:
    try:
        _read_config(path)
    except (ValueError, KeyError) as error:
        raise _refusal(name, error) from None


def convert(folder: Path, target: Path) -> Path:
    """Write `target` from the checkpoint in `folder`, whole or not at all."""
    name, partial = target.stem.removesuffix("-Q8_0"), target.with_suffix(".partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                if not target.exists():  # another process may have held the lock
                    _write(folder, partial, name)
                    partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
    except (ValueError, KeyError) as error:
        raise _refusal(name, error) from None
    except OSError as error:
        raise StartupError(f"cannot convert to {target}: {error}") from None
    return target


def _refusal(name: str, error: Exception) -> StartupError:
    reason = f"{error} is missing" if isinstance(error, KeyError) else error
    return StartupError(f"{name} has no GGUF file and cannot be converted: {reason}; {ADVICE}")


def _read_config(path: Path) -> Json:
    """config.json, with transformers' defaults filled in."""
    config = {key: value for key, value in json.loads(path.read_bytes()).items() if value}
    if (architecture := config.get("architectures", ["unknown"])[0]) != "LlamaForCausalLM":
        raise ValueError(f"its architecture is {architecture}, not LlamaForCausalLM")
    if "quantization_config" in config:
        raise ValueError("its weights are already quantized")
    if config.get("hidden_act", "silu") != "silu":
        raise ValueError(f"its activation is {config['hidden_act']}")
    config |= config.get("rope_scaling", {}) | config.get("rope_parameters", {})
    heads = config["num_attention_heads"]
    defaults = {
        "num_key_value_heads": heads,
        "head_dim": config["hidden_size"] // heads,
        "rope_theta": 10000.0,
        "rope_type": config.get("type", "default"),
    }
    config = defaults | config
    if config["rope_type"] not in ("default", "linear", "llama3"):
        raise ValueError(f"its RoPE scaling is {config['rope_type']}")
    return config


def _write(folder: Path, path: Path, name: str) -> None:
    config = _read_config(folder / "config.json")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    _add_hyperparameters(writer, config)
    add_tokenizer(writer, folder, config["vocab_size"])
    weights = list(_weights(folder, config))
    for weight in weights:
        size = math.prod(gguf.quant_shape_to_byte_shape(weight.shape, weight.type))
        writer.add_tensor_info(weight.name, weight.shape, np.dtype("f4"), size, weight.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for weight in track(weights, f"Converting {name}", console=Console(stderr=True)):
        writer.write_tensor_data(gguf.quantize(weight.read(), weight.type))
    writer.close()


def _add_hyperparameters(writer: gguf.GGUFWriter, config: Json) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    if config["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config["factor"])


def _weights(folder: Path, config: Json) -> Iterator[Weight]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for weight in _read_safetensors(folder):
        if weight.name.endswith(".inv_freq"):
            continue
        name = names.get_name(weight.name, (".weight", ".bias"))
        if name is None:
            raise ValueError(f"llama.cpp has no place for {weight.name}")
        if ".attn_q." in name or ".attn_k." in name:
            weight = _permute_for_rope(weight, config["head_dim"])
        yield weight._replace(name=name)
    if config["rope_type"] == "llama3":
        yield Weight("rope_freqs.weight", (config["head_dim"] // 2,), lambda: _rope_factors(config))


def _permute_for_rope(weight: Weight, head_dim: int) -> Weight:
    """RoPE pairs a head's row i with i + head_dim / 2 in transformers; in llama.cpp, neighbours."""
    order = np.arange(weight.shape[0]).reshape(-1, 2, head_dim // 2).swapaxes(1, 2).ravel()
    return weight._replace(read=lambda: weight.read()[order])


def _rope_factors(config: Json) -> Floats:
    """What Llama 3 divides each frequency by: 1 for fast ones, `factor` for slow ones."""
    frequencies = config["rope_theta"] ** -np.arange(0, 1, 2 / config["head_dim"])
    turns = frequencies * config["original_max_position_embeddings"] / (2 * np.pi)
    ramp = config["low_freq_factor"], config["high_freq_factor"]
    return np.asarray(1 / np.interp(turns, ramp, (1 / config["factor"], 1)), np.float32)


def _read_safetensors(folder: Path) -> Iterator[Weight]:
    paths = sorted(folder.glob("model*.safetensors"))
    shards = re.search(r"-of-(\d+)\.", paths[0].name) if paths else None
    if len(paths) != (int(shards[1]) if shards else 1):
        raise ValueError("its safetensors files are missing")
    for path in paths:
        for name, tensor in SafetensorsLocal(path).tensors.items():
            if tensor.dtype not in ("F32", "F16", "BF16"):
                raise ValueError(f"{name} has type {tensor.dtype}")
            yield Weight(name, tensor.shape, functools.partial(_as_floats, tensor))


def _as_floats(tensor: LocalTensor) -> Floats:
    rows = np.array(tensor.mmap_bytes()).reshape(*tensor.shape[:-1], -1)
    return gguf.dequantize(rows, GGMLQuantizationType[tensor.dtype])
