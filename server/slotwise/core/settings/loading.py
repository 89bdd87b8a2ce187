"""Which model to load, and where its weights go."""

import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from slotwise.core.settings.flag import (
    Count,
    FilePath,
    Limit,
    Listed,
    Positive,
    Section,
    Switch,
    flag,
    meaning,
    split,
)


def _key_value(text: Any) -> Any:
    if not isinstance(text, str):
        return text
    match re.split("[=:]", text, maxsplit=2):
        case [key, "int", value] if re.fullmatch(r"[+-]?\d{1,18}", value):
            return key, int(value)
        case [key, "float", value]:
            return key, float(value)
        case [key, "bool", "true" | "false" as value]:
            return key, value == "true"
        case [key, "str", value]:
            return key, value
    raise ValueError("expected KEY=TYPE:VALUE, where TYPE is int, float, bool or str")


class Placement(NamedTuple):
    pattern: str
    buffer: str


def _placement(text: Any) -> Any:
    if not isinstance(text, str):
        return text
    pattern, _, buffer = text.rpartition("=")
    if not pattern or not buffer:
        raise ValueError("expected PATTERN=BUFFER, such as exps=CPU")
    return pattern, buffer


def _endpoint(text: str) -> str:
    match = re.fullmatch(r"[\w.-]+:([0-9]{1,5})", text, re.ASCII)
    if not match or not 0 < int(match[1]) < 65536:
        raise ValueError("expected HOST:PORT, where HOST is a name or an IPv4 address")
    return text


KeyValue = Annotated[tuple[str, bool | int | float | str], BeforeValidator(_key_value)]
LayerCount = Annotated[Count, Field(le=4096)]
Layers = Annotated[Limit | None, meaning(auto=None, all=-1)]


class Source(Section):
    """Model"""

    model: FilePath | None = flag(None, "A GGUF file, or the first of a split model.", "-m")
    hf_repo: str | None = flag(
        None, "A Hugging Face repository, as USER/MODEL[:QUANT].", "-hf -hfr"
    )
    hf_file: str | None = flag(None, "The file to take from that repository.", "-hff")
    hf_token: Annotated[str | None, Field(repr=False)] = flag(
        None, "A Hugging Face access token.", "-hft", env="HF_TOKEN"
    )
    offline: bool = flag(False, "Use downloaded models only; never call the hub.")
    alias: Listed[str] = flag((), "The model's names in the API.", "-a", repeat=True)
    tags: Listed[str] = flag((), "Labels to show in /v1/models.", repeat=True)
    override_kv: Listed[KeyValue] = flag(
        (), "Replace GGUF metadata: KEY=TYPE:VALUE with int, float, bool or str.", repeat=True
    )


class Devices(Section):
    """Devices and memory"""

    n_gpu_layers: Layers = flag(
        None, "Layers to keep on GPUs: a number, all or auto.", "-ngl --gpu-layers"
    )
    device: Listed[str] | None = flag(None, "Devices to use, from --list-devices, or none.", "-dev")
    rpc: Listed[Annotated[str, AfterValidator(_endpoint)]] = flag(
        (), "Also use the devices of these RPC workers: HOST:PORT.", repeat=True
    )
    fit: Switch = flag("on", "Fit what was left unset to the free memory.", "-fit")
    fit_target: Listed[Count] = flag(
        (1024,), "MiB that --fit leaves free on each GPU, or on all.", "-fitt"
    )
    fit_ctx: Positive | None = flag(
        None, "The context that --fit keeps before it moves weights.", "-fitc"
    )
    split_mode: Literal["none", "layer", "row", "tensor"] = flag(
        "layer", "How GPUs share the model.", "-sm"
    )
    tensor_split: Annotated[tuple[Annotated[float, Field(ge=0)], ...], split("/"), split()] = flag(
        (), "Each GPU's share of the model, such as 3,1.", "-ts"
    )
    main_gpu: Count = flag(0, "The GPU to use with --split-mode none or row.", "-mg")
    cpu_moe: bool = flag(False, "Keep all expert weights on the CPU.", "-cmoe")
    n_cpu_moe: LayerCount = flag(0, "Keep the first N layers' experts on the CPU.", "-ncmoe")
    n_cpu_ffn: LayerCount = flag(0, "Keep the first N layers' dense FFNs on the CPU.", "-ncffn")
    override_tensor: Listed[Annotated[Placement, BeforeValidator(_placement)]] = flag(
        (), "Place tensors whose names match: PATTERN=BUFFER.", "-ot", repeat=True
    )
    load_mode: Literal["auto", "none", "mmap", "mlock", "mmap+mlock", "dio"] | None = flag(
        None, "How weights are read. Takes the place of --mmap and --mlock.", "-lm"
    )
    mmap: bool | None = flag(None, "Map the model file instead of reading it.")
    mlock: bool = flag(False, "Keep the weights from being swapped out.")
    lazy_mode: Literal["on", "off", "auto"] = flag(
        "auto", "Read per-layer embeddings on demand.", "-lzm"
    )
    numa: Literal["distribute", "isolate", "numactl"] | None = flag(
        None, "How threads use NUMA nodes."
    )
    repack: bool = flag(True, "Repack weights for this CPU's kernels.", off="-nr")
    no_host: bool = flag(False, "Do not put CPU weights in a GPU's pinned memory.")
    check_tensors: bool = flag(False, "Check weights for invalid values at load.")
    kv_offload: bool = flag(True, "Keep the KV cache on GPUs.", "-kvo", off="-nkvo")
    op_offload: bool = flag(True, "Let GPUs run large batches on CPU weights.")
