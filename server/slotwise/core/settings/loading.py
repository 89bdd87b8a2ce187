"""Which model to load, and where its weights go."""

import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from slotwise.core.settings.flag import (
    Count,
    FilePath,
    Flag,
    Limit,
    Listed,
    Positive,
    Section,
    Switch,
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
Layers = Annotated[Limit | None, meaning(auto=None, all=-1)]


class Source(Section):
    """Model"""

    model: Annotated[FilePath | None, Flag("A GGUF file, or the first of a split model.", "-m")] = (
        None
    )
    hf_repo: Annotated[
        str | None, Flag("A Hugging Face repository, as USER/MODEL[:QUANT].", "-hf -hfr")
    ] = None
    hf_file: Annotated[str | None, Flag("The file to take from that repository.", "-hff")] = None
    hf_token: Annotated[
        str | None, Flag("A Hugging Face access token.", "-hft", env="HF_TOKEN"), Field(repr=False)
    ] = None
    offline: Annotated[bool, Flag("Use downloaded models only; never call the hub.")] = False
    alias: Annotated[Listed[str], Flag("The model's names in the API.", "-a", repeat=True)] = ()
    tags: Annotated[Listed[str], Flag("Labels to show in /v1/models.", repeat=True)] = ()
    override_kv: Annotated[
        Listed[KeyValue],
        Flag("Replace GGUF metadata: KEY=TYPE:VALUE with int, float, bool or str.", repeat=True),
    ] = ()


class Devices(Section):
    """Devices and memory"""

    n_gpu_layers: Annotated[
        Layers, Flag("Layers to keep on GPUs: a number, all or auto.", "-ngl --gpu-layers")
    ] = None
    device: Annotated[
        Listed[str] | None, Flag("Devices to use, from --list-devices, or none.", "-dev")
    ] = None
    rpc: Annotated[
        Listed[Annotated[str, AfterValidator(_endpoint)]],
        Flag("Also use the devices of these RPC workers: HOST:PORT.", repeat=True),
    ] = ()
    fit: Annotated[Switch, Flag("Fit what was left unset to the free memory.", "-fit")] = "on"
    fit_target: Annotated[
        Listed[Count], Flag("MiB that --fit leaves free on each GPU, or on all.", "-fitt")
    ] = (1024,)
    fit_ctx: Annotated[
        Positive | None, Flag("The context that --fit keeps before it moves weights.", "-fitc")
    ] = None
    split_mode: Annotated[
        Literal["none", "layer", "row", "tensor"], Flag("How GPUs share the model.", "-sm")
    ] = "layer"
    tensor_split: Annotated[
        tuple[Annotated[float, Field(ge=0)], ...],
        split("/"),
        split(),
        Flag("Each GPU's share of the model, such as 3,1.", "-ts"),
    ] = ()
    main_gpu: Annotated[Count, Flag("The GPU to use with --split-mode none or row.", "-mg")] = 0
    cpu_moe: Annotated[bool, Flag("Keep all expert weights on the CPU.", "-cmoe")] = False
    n_cpu_moe: Annotated[
        Count, Field(le=4096), Flag("Keep the first N layers' experts on the CPU.", "-ncmoe")
    ] = 0
    n_cpu_ffn: Annotated[
        Count, Field(le=4096), Flag("Keep the first N layers' dense FFNs on the CPU.", "-ncffn")
    ] = 0
    override_tensor: Annotated[
        Listed[Annotated[Placement, BeforeValidator(_placement)]],
        Flag("Place tensors whose names match: PATTERN=BUFFER.", "-ot", repeat=True),
    ] = ()
    load_mode: Annotated[
        Literal["auto", "none", "mmap", "mlock", "mmap+mlock", "dio"] | None,
        Flag("How weights are read. Takes the place of --mmap and --mlock.", "-lm"),
    ] = None
    mmap: Annotated[bool | None, Flag("Map the model file instead of reading it.")] = None
    mlock: Annotated[bool, Flag("Keep the weights from being swapped out.")] = False
    lazy_mode: Annotated[
        Literal["on", "off", "auto"], Flag("Read per-layer embeddings on demand.", "-lzm")
    ] = "auto"
    numa: Annotated[
        Literal["distribute", "isolate", "numactl"] | None, Flag("How threads use NUMA nodes.")
    ] = None
    repack: Annotated[bool, Flag("Repack weights for this CPU's kernels.", off="-nr")] = True
    no_host: Annotated[bool, Flag("Do not put CPU weights in a GPU's pinned memory.")] = False
    check_tensors: Annotated[bool, Flag("Check weights for invalid values at load.")] = False
    kv_offload: Annotated[bool, Flag("Keep the KV cache on GPUs.", "-kvo", off="-nkvo")] = True
    op_offload: Annotated[bool, Flag("Let GPUs run large batches on CPU weights.")] = True
