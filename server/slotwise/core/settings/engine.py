"""What the worker loads and computes with: the model, devices, context, cache and speculation."""

import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from slotwise.core.cores import physical_cores
from slotwise.core.settings.flag import (
    Automatic,
    Count,
    FilePath,
    Limit,
    Listed,
    Positive,
    Section,
    Share,
    Switch,
    flag,
    meaning,
    split,
    unset_below,
)

CacheType = Literal[
    "f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"
]
NgramType = Literal["ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"]
DraftType = Literal[
    "draft-mtp", "draft-simple", "draft-eagle3", "draft-dflash", "draft-dflash2", "draft-dspark"
]
SpecType = Literal["auto", "none", DraftType, NgramType]
NonNegative = Annotated[float, Field(ge=0)]
Threads = Annotated[Annotated[int, Field(le=512)] | None, unset_below(1)]  # ggml's maximum
# Even planning a context takes memory for each token, so a slip of the finger could fill the RAM.
ContextSize = Annotated[
    Annotated[Limit, Field(le=2**25)] | None, meaning(auto=None), unset_below(1)
]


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


def _cpu_mask(text: str) -> str:
    if not re.fullmatch(r"(0x)?[0-9a-f]{1,128}", text, re.IGNORECASE):
        raise ValueError("expected a hexadecimal number, such as 0xFF")
    return text


def _cpu_range(text: str) -> str:
    if not re.fullmatch(r"[0-9]{0,3}-[0-9]{0,3}", text) or not _cpus_in(text):
        raise ValueError("expected FIRST-LAST, such as 0-7")
    return text


def _cpus_in(span: str) -> range:
    first, last = span.split("-")
    return range(int(first or 0), int(last or 511) + 1)


KeyValue = Annotated[tuple[str, bool | int | float | str], BeforeValidator(_key_value)]
Placements = Listed[Annotated[Placement, BeforeValidator(_placement)]]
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
    moe_cache_mib: Count = flag(0, "MiB of GPU memory for the most used of the CPU's experts.")
    moe_cache_cpu_share: Share = flag(
        0.0, "The share of that cache's misses that the CPU computes."
    )
    n_cpu_ffn: LayerCount = flag(0, "Keep the first N layers' dense FFNs on the CPU.", "-ncffn")
    override_tensor: Placements = flag(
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


class ContextSettings(Section):
    """Context and batching"""

    ctx_size: ContextSize = flag(None, "Tokens of context, shared by all slots.", "-c")
    parallel: Automatic = flag(None, "Requests served at once.", "-np", env="LLAMA_ARG_N_PARALLEL")
    batch_size: Positive | None = flag(
        None,
        "The most tokens in a batch; by default 2048, or more for several GPUs.",
        "-b",
        env="LLAMA_ARG_BATCH",
    )
    ubatch_size: Positive | None = flag(
        None,
        "Tokens in a micro-batch; by default 512, or 2048 on a GPU with room and a long context.",
        "-ub",
        env="LLAMA_ARG_UBATCH",
    )
    threads: Threads = flag(None, "CPU threads; by default, one per fast core.", "-t")
    threads_batch: Threads = flag(None, "CPU threads for prompts; by default, as --threads.", "-tb")
    cpu_mask: Annotated[str, AfterValidator(_cpu_mask)] | None = flag(
        None, "The CPUs that the model runs on, as bits in hexadecimal.", "-C"
    )
    cpu_range: Annotated[str, AfterValidator(_cpu_range)] | None = flag(
        None, "Further CPUs that the model runs on: FIRST-LAST.", "-Cr"
    )
    prio: Annotated[int, Field(ge=-1, le=3)] = flag(0, "The model's priority, from -1 to 3.")
    poll: Annotated[int, Field(ge=0, le=100)] | None = flag(
        None, "How long idle threads spin, from 0 to 100, in builds with GNU OpenMP."
    )
    cont_batching: bool = flag(True, "Let requests join while others generate.", "-cb", off="-nocb")
    kv_unified: bool = flag(
        True, "Let one request use the whole context, not a slot's share.", "-kvu", off="-no-kvu"
    )
    kv_unified_per_slot: Annotated[Limit | None, unset_below(1)] = flag(
        None, "The most tokens in one request; by default -c is then -np times as many."
    )
    flash_attn: Switch = flag("auto", "Use flash attention.", "-fa")
    cache_type_k: CacheType = flag("f16", "The KV cache's type for keys.", "-ctk")
    cache_type_v: CacheType = flag("f16", "The KV cache's type for values.", "-ctv")
    warmup: bool = flag(True, "Run the model once before serving.")
    sleep_idle_seconds: Annotated[Limit | None, unset_below(1)] = flag(
        None, "Unload the model after this long without a request."
    )
    hang_seconds: Annotated[float, Field(gt=0)] = flag(
        300, "Restart the engine if one step takes longer than this."
    )
    embeddings: bool | None = flag(
        None, "Serve embeddings; by default, if the model is made for them.", "--embedding"
    )
    reranking: bool = flag(False, "Rerank, even if the model's file does not say so.", "--rerank")
    pooling: Literal["none", "mean", "cls", "last", "rank"] | None = flag(
        None, "How token embeddings become one; by default, as the model says."
    )

    @property
    def n_batch(self) -> int:
        return self.batch_size or 2048

    @property
    def n_ubatch(self) -> int:
        return self.ubatch_size or 512

    @property
    def n_threads(self) -> int:
        return self.threads or physical_cores()

    @property
    def n_threads_batch(self) -> int:
        return self.threads_batch or self.n_threads

    @property
    def cpus(self) -> set[int]:
        """Empty if any may be used."""
        mask = int(self.cpu_mask or "0", 16)
        masked = {cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1}
        return masked.union(_cpus_in(self.cpu_range) if self.cpu_range else ())


class Rope(Section):
    """RoPE and YaRN"""

    rope_scaling: Literal["none", "linear", "yarn"] | None = flag(
        None, "How positions are stretched.", env="LLAMA_ARG_ROPE_SCALING_TYPE"
    )
    rope_scale: Annotated[float, Field(gt=0)] | None = flag(None, "Stretch the context N times.")
    rope_freq_base: NonNegative | None = flag(None, "The base frequency.")
    rope_freq_scale: NonNegative | None = flag(None, "The inverse of --rope-scale.")
    yarn_orig_ctx: Count | None = flag(None, "The context before stretching.")
    yarn_ext_factor: float | None = flag(None, "The extrapolation mix.")
    yarn_attn_factor: float | None = flag(None, "The attention magnitude.")
    yarn_beta_slow: float | None = flag(None, "The high correction dimension.")
    yarn_beta_fast: float | None = flag(None, "The low correction dimension.")

    @property
    def frequency_scale(self) -> float | None:
        """What the two scale flags come to. None leaves it to the model."""
        return 1 / self.rope_scale if self.rope_scale else self.rope_freq_scale

    def stretched(self, trained: int) -> int:
        """The longest sequence that a model which was trained on `trained` tokens can follow."""
        return max(trained, int((self.yarn_orig_ctx or trained) / (self.frequency_scale or 1)))


class CacheSettings(Section):
    """Prompt cache"""

    cache_prompt: bool = flag(True, "Reuse prompts that were computed before.")
    cache_ram: Limit | None = flag(
        None, "MiB of RAM for prompts; 0 is none and -1 unlimited.", "-cram"
    )
    cache_idle_slots: bool = flag(True, "Move idle prompts to RAM where they slow attention down.")
    cache_disk: Count | None = flag(None, "MiB of disk for prompts; 0 is none.")
    cache_dir: FilePath | None = flag(
        None, "The folder for prompts on disk; by default, under XDG_CACHE_HOME."
    )
    ctx_checkpoints: Count | None = flag(
        None, "The most checkpoints for one prompt.", "-ctxcp --swa-checkpoints"
    )
    checkpoint_min_step: Count = flag(
        2048,
        "Tokens between routine checkpoints.",
        "-cms",
        env="LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT",
    )
    slot_save_path: FilePath | None = flag(None, "The folder for saved slots.")


class SpeculationSettings(Section):
    """Speculative decoding"""

    spec_type: Listed[SpecType] = flag(
        ("auto",),
        "The drafters to use. With auto, each drafts only while that is faster.",
        repeat=True,
    )
    spec_draft_n_max: Count | None = flag(
        None, "The longest draft.", "--draft --draft-n --draft-max", env="LLAMA_ARG_DRAFT_MAX"
    )
    spec_draft_n_min: Count = flag(
        0, "The shortest draft.", "--draft-min --draft-n-min", env="LLAMA_ARG_DRAFT_MIN"
    )
    spec_draft_p_min: Share = flag(
        0.0, "End a draft at a token less likely than this.", "--draft-p-min"
    )
    spec_draft_model: FilePath | None = flag(
        None, "A drafter's GGUF: a small model, an MTP head, EAGLE3 or DFlash.", "-md --model-draft"
    )
    spec_draft_hf: str | None = flag(
        None,
        "A drafter's repository, as for --hf-repo.",
        "-hfd -hfrd --hf-repo-draft",
        env="LLAMA_ARG_SPEC_DRAFT_HF_REPO",
    )
    spec_draft_ngl: Layers = flag(
        None,
        "The draft model's layers to keep on GPUs.",
        "-ngld --gpu-layers-draft --n-gpu-layers-draft",
        env="LLAMA_ARG_N_GPU_LAYERS_DRAFT",
    )
    spec_draft_device: Listed[str] | None = flag(
        None, "The draft model's devices; by default, as --device.", "-devd --device-draft"
    )
    spec_draft_cpu_moe: bool = flag(
        False, "--cpu-moe for the draft model.", "-cmoed --cpu-moe-draft"
    )
    spec_draft_n_cpu_moe: LayerCount = flag(
        0, "--n-cpu-moe for the draft model.", "-ncmoed --spec-draft-ncmoe --n-cpu-moe-draft"
    )
    spec_draft_override_tensor: Placements = flag(
        (), "--override-tensor for the draft model.", "-otd --override-tensor-draft", repeat=True
    )
    spec_draft_type_k: CacheType = flag(
        "f16",
        "The type of a drafter's keys.",
        "-ctkd --cache-type-k-draft",
        env="LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K",
    )
    spec_draft_type_v: CacheType = flag(
        "f16",
        "The type of a drafter's values.",
        "-ctvd --cache-type-v-draft",
        env="LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V",
    )
    spec_draft_n_ubatch: Annotated[Count | None, unset_below(1)] = flag(
        None, "Tokens in a drafter's micro-batch."
    )

    @property
    def named_drafter(self) -> str | None:
        return next((name for name in self.spec_type if name.startswith("draft-")), None)

    @property
    def draft_in_repo(self) -> str | None:
        """Beside -hfd, a GGUF in -md that is not on this machine is one of that repository's."""
        file = self.spec_draft_hf and self.spec_draft_model
        return str(file) if file and file.suffix == ".gguf" and not file.exists() else None

    @property
    def wants_drafter(self) -> bool:
        """Whether one with weights of its own is named, or left to `auto`."""
        is_wanted = self.named_drafter is not None or set(self.spec_type) <= {"auto"}
        return is_wanted and "none" not in self.spec_type

    @model_validator(mode="after")
    def _check_draft_model(self) -> Self:
        given = self.spec_draft_model or self.spec_draft_hf
        named = sorted({name for name in self.spec_type if name.startswith("draft-")})
        if len(named) > 1 and "none" not in self.spec_type:
            raise ValueError(f"--spec-type takes {named[0]} or {named[1]}, not both")
        if "draft-simple" in self.spec_type and not given:
            raise ValueError("--spec-type draft-simple needs a draft model: give -md or -hfd")
        if given and not (named or {"auto", "none"} & set(self.spec_type)):
            raise ValueError("a draft model is only used with --spec-type auto or a draft-* name")
        return self
