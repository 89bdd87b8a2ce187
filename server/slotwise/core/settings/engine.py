"""What the worker computes with: the context, the prompt cache and speculation."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from slotwise.core.cores import physical_cores
from slotwise.core.settings.flag import (
    Automatic,
    Count,
    FilePath,
    Flag,
    Limit,
    Listed,
    Positive,
    Section,
    Share,
    Switch,
    meaning,
    unset_below,
)
from slotwise.core.settings.loading import Layers

CacheType = Literal[
    "f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"
]
SpecType = Literal[
    "auto",
    "none",
    "draft-mtp",
    "draft-simple",
    "ngram-simple",
    "ngram-map-k",
    "ngram-map-k4v",
    "ngram-mod",
    "ngram-cache",
]
Scale = Annotated[float, Field(ge=0)]
Threads = Annotated[Annotated[int, Field(le=512)] | None, unset_below(1)]  # ggml's maximum
# Even planning a context takes memory for each token, so a slip of the finger could fill the RAM.
Tokens = Annotated[Annotated[Limit, Field(le=2**25)] | None, meaning(auto=None), unset_below(1)]


class ContextSettings(Section):
    """Context and batching"""

    ctx_size: Annotated[Tokens, Flag("Tokens of context, shared by all slots.", "-c")] = None
    parallel: Annotated[
        Automatic, Flag("Requests served at once.", "-np", env="LLAMA_ARG_N_PARALLEL")
    ] = None
    batch_size: Annotated[
        Positive, Flag("The most tokens in one step.", "-b", env="LLAMA_ARG_BATCH")
    ] = 2048
    ubatch_size: Annotated[
        Positive, Flag("The most tokens in one pass of the model.", "-ub", env="LLAMA_ARG_UBATCH")
    ] = 512
    threads: Annotated[Threads, Flag("CPU threads; by default, one per core.", "-t")] = None
    threads_batch: Annotated[
        Threads, Flag("CPU threads for prompts; by default, as --threads.", "-tb")
    ] = None
    cont_batching: Annotated[
        bool, Flag("Let requests join while others generate.", "-cb", off="-nocb")
    ] = True
    kv_unified: Annotated[
        bool,
        Flag("Let one request use the whole context, not a slot's share.", "-kvu", off="-no-kvu"),
    ] = True
    flash_attn: Annotated[Switch, Flag("Use flash attention.", "-fa")] = "auto"
    cache_type_k: Annotated[CacheType, Flag("The KV cache's type for keys.", "-ctk")] = "f16"
    cache_type_v: Annotated[CacheType, Flag("The KV cache's type for values.", "-ctv")] = "f16"
    warmup: Annotated[bool, Flag("Run the model once before serving.")] = True
    sleep_idle_seconds: Annotated[
        Limit | None, unset_below(1), Flag("Unload the model after this long without a request.")
    ] = None
    hang_seconds: Annotated[
        float, Field(gt=0), Flag("Restart the engine if one step takes longer than this.")
    ] = 300
    embeddings: Annotated[bool, Flag("Serve embeddings.", "--embedding")] = False
    pooling: Annotated[
        Literal["none", "mean", "cls", "last"] | None,
        Flag("How token embeddings become one; by default, as the model says."),
    ] = None

    @property
    def n_threads(self) -> int:
        return self.threads or physical_cores()

    @property
    def n_threads_batch(self) -> int:
        return self.threads_batch or self.n_threads


class Rope(Section):
    """RoPE and YaRN"""

    rope_scaling: Annotated[
        Literal["none", "linear", "yarn"] | None,
        Flag("How positions are stretched.", env="LLAMA_ARG_ROPE_SCALING_TYPE"),
    ] = None
    rope_scale: Annotated[
        Annotated[float, Field(gt=0)] | None, Flag("Stretch the context N times.")
    ] = None
    rope_freq_base: Annotated[Scale | None, Flag("The base frequency.")] = None
    rope_freq_scale: Annotated[Scale | None, Flag("The inverse of --rope-scale.")] = None
    yarn_orig_ctx: Annotated[Count | None, Flag("The context before stretching.")] = None
    yarn_ext_factor: Annotated[float | None, Flag("The extrapolation mix.")] = None
    yarn_attn_factor: Annotated[float | None, Flag("The attention magnitude.")] = None
    yarn_beta_slow: Annotated[float | None, Flag("The high correction dimension.")] = None
    yarn_beta_fast: Annotated[float | None, Flag("The low correction dimension.")] = None

    @property
    def frequency_scale(self) -> float | None:
        """What the two scale flags come to. None leaves it to the model."""
        return 1 / self.rope_scale if self.rope_scale else self.rope_freq_scale

    def stretched(self, trained: int) -> int:
        """The longest sequence that a model which was trained on `trained` tokens can follow."""
        return max(trained, int((self.yarn_orig_ctx or trained) / (self.frequency_scale or 1)))


class CacheSettings(Section):
    """Prompt cache"""

    cache_prompt: Annotated[bool, Flag("Reuse prompts that were computed before.")] = True
    cache_ram: Annotated[
        Limit | None, Flag("MiB of RAM for prompts; 0 is none and -1 unlimited.", "-cram")
    ] = None
    cache_disk: Annotated[Count | None, Flag("MiB of disk for prompts; 0 is none.")] = None
    cache_dir: Annotated[
        FilePath | None, Flag("The folder for prompts on disk; by default, under XDG_CACHE_HOME.")
    ] = None
    ctx_checkpoints: Annotated[
        Count | None,
        Flag("The most checkpoints for one prompt.", "-ctxcp --swa-checkpoints"),
    ] = None
    checkpoint_min_step: Annotated[
        Count,
        Flag(
            "Tokens between routine checkpoints.", "-cms", env="LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT"
        ),
    ] = 2048
    slot_save_path: Annotated[FilePath | None, Flag("The folder for saved slots.")] = None


class SpeculationSettings(Section):
    """Speculative decoding"""

    spec_type: Annotated[
        Listed[SpecType],
        Flag("The drafters to use. With auto, each drafts only while it pays.", repeat=True),
    ] = ("auto",)
    spec_draft_n_max: Annotated[
        Count | None,
        Flag("The longest draft.", "--draft --draft-n --draft-max", env="LLAMA_ARG_DRAFT_MAX"),
    ] = None
    spec_draft_n_min: Annotated[
        Count, Flag("The shortest draft.", "--draft-min --draft-n-min", env="LLAMA_ARG_DRAFT_MIN")
    ] = 0
    spec_draft_p_min: Annotated[
        Share, Flag("End a draft at a token less likely than this.", "--draft-p-min")
    ] = 0.0
    spec_draft_model: Annotated[
        FilePath | None, Flag("A draft model's GGUF.", "-md --model-draft")
    ] = None
    spec_draft_hf: Annotated[
        str | None,
        Flag(
            "A draft model's repository, as for --hf-repo.",
            "-hfd -hfrd --hf-repo-draft",
            env="LLAMA_ARG_SPEC_DRAFT_HF_REPO",
        ),
    ] = None
    spec_draft_ngl: Annotated[
        Layers,
        Flag(
            "The draft model's layers to keep on GPUs.",
            "-ngld --gpu-layers-draft --n-gpu-layers-draft",
            env="LLAMA_ARG_N_GPU_LAYERS_DRAFT",
        ),
    ] = None
    spec_draft_device: Annotated[
        Listed[str] | None,
        Flag("The draft model's devices; by default, as --device.", "-devd --device-draft"),
    ] = None

    @model_validator(mode="after")
    def _check_draft_model(self) -> Self:
        given = self.spec_draft_model or self.spec_draft_hf
        if "draft-simple" in self.spec_type and not given:
            raise ValueError("--spec-type draft-simple needs a draft model: give -md or -hfd")
        if given and not {"auto", "none", "draft-simple"} & set(self.spec_type):
            raise ValueError("a draft model is only used with --spec-type auto or draft-simple")
        return self
