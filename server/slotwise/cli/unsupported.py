"""llama-server's flags and variables that are not settings here, and those of its older versions.

One that cannot change a result is accepted with a note. One that would is refused, because a
server that started without it would give answers that its user did not ask for.
"""

from typing import NamedTuple


class UnsupportedFlag(NamedTuple):
    names: list[str]
    variables: list[str]  # those that do not follow from a name
    takes_value: bool
    reason: str
    refused: bool


def _flags(reasons: dict[str, str], *, refused: bool) -> list[UnsupportedFlag]:
    """Each flag is written as its spellings, then X for each value, with commas between flags."""
    return [
        UnsupportedFlag(
            names=[word for word in words if word.startswith("-")],
            variables=[word for word in words if "_" in word],
            takes_value="X" in words,
            reason=reason,
            refused=refused,
        )
        for reason, text in reasons.items()
        for words in map(str.split, text.split(","))
    ]


NOTED = {
    "threads may move between the CPUs of --cpu-mask": "--cpu-strict X",
    "prompts run on the same threads as replies; see --cpu-mask, --prio and --poll": """
        -Cb --cpu-mask-batch X, -Crb --cpu-range-batch X, --cpu-strict-batch X, --prio-batch X,
        --poll-batch X""",
    "one event loop serves all HTTP requests": "--threads-http X",
    "every request reuses the longest prefix held anywhere": """
        -sps --slot-prompt-similarity X, --cache-reuse X""",
    "a sliding-window model resumes from checkpoints": "--swa-full",
    "the context is never shifted": "--keep X, --no-context-shift",
    "timings are always reported": "--perf, --no-perf",
    "tokens are sampled on the CPU": """
        -bs --backend-sampling, --spec-draft-backend-sampling, --no-spec-draft-backend-sampling""",
    "the log has one layout; see --verbose and --log-jsonl": """
        -lv --verbosity --log-verbosity X, --log-colors X, --log-prefix, --no-log-prefix,
        --log-timestamps, --no-log-timestamps, --verbose-prompt, -dkvc --dump-kv-cache""",
    "the draft model follows the main model's settings": """
        -td --spec-draft-threads --threads-draft X,
        -tbd --spec-draft-threads-batch --threads-batch-draft X,
        -Cd --spec-draft-cpu-mask --cpu-mask-draft X,
        -Crd --spec-draft-cpu-range --cpu-range-draft X,
        --spec-draft-cpu-strict --cpu-strict-draft X, --spec-draft-prio --prio-draft X,
        --spec-draft-poll --poll-draft X,
        -Cbd --spec-draft-cpu-mask-batch --cpu-mask-batch-draft X,
        --spec-draft-cpu-strict-batch --cpu-strict-batch-draft X,
        --spec-draft-prio-batch --prio-batch-draft X, --spec-draft-poll-batch --poll-batch-draft X,
        -cd --spec-draft-ctx-size --ctx-size-draft X""",
    "drafting tunes itself and never changes the text": """
        --spec-draft-p-split --draft-p-split X, --spec-draft-sampling X,
        --spec-ngram-mod-n-min X, --spec-ngram-mod-n-max X, --spec-ngram-mod-n-match X,
        --spec-ngram-simple-size-n X, --spec-ngram-simple-size-m X, --spec-ngram-simple-min-hits X,
        --spec-ngram-map-k-size-n X, --spec-ngram-map-k-size-m X, --spec-ngram-map-k-min-hits X,
        --spec-ngram-map-k4v-size-n X, --spec-ngram-map-k4v-size-m X,
        --spec-ngram-map-k4v-min-hits X, --spec-ngram-size-n X, --spec-ngram-size-m X,
        --spec-ngram-min-hits X, -lcs --lookup-cache-static X, -lcd --lookup-cache-dynamic X""",
    "the KV cache needs no defragmenting": "-dt --defrag-thold X",
    "images are encoded one tile at a time": "--mtmd-batch-max-tokens X",
    "there is no video and no speech": """
        --video-fps X, --video-timestamp-interval X, --video-ffmpeg-dir X, --tts-lang X,
        --tts-voice X, --tts-use-guide-tokens, -mv --model-vocoder X, -hfv -hfrv --hf-repo-v X,
        -hffv --hf-file-v X""",
    "the web UI keeps its own settings": """
        --ui-config --webui-config X, --ui-config-file --webui-config-file X""",
    "the server runs no tools and opens no tunnel": """
        -no-ag --no-agent, --no-ui-mcp-proxy --no-webui-mcp-proxy, --tools-runtime X,
        --ui-mcp-proxy-allow-private-urls, --allow-unauthenticated-tools, --connect-code X""",
    "models make way until --fit-target is free": "--models-memory-margin X",
    "/props is read-only": "--props LLAMA_ARG_ENDPOINT_PROPS",
    "replies are always parsed": "--no-skip-chat-parsing",
    "use --load-mode dio": "-dio --direct-io LLAMA_ARG_DIO, -ndio --no-direct-io",
    "use --checkpoint-min-step": """
        -cpent --checkpoint-every-n-tokens X LLAMA_ARG_CHECKPOINT_EVERY_NT""",
    "there are no Vertex AI routes": "AIP_MODE X",
}

REFUSED = {
    "control vectors are not applied": """
        --control-vector X, --control-vector-scaled X, --control-vector-layer-range X X""",
    "downloads come from the hub alone; pass the file to --mmproj": "-mmu --mmproj-url X",
    "downloads come from the hub alone; use -hf, or pass the file to -m": """
        -mu --model-url X, -dr --docker-repo X""",
    "a split model's files must be in one folder; pass the first to -m": "--ple --shard X",
    "these shortcuts to models are not kept; name the model with -hf": """
        --embd-gemma-default, --fim-qwen-1.5b-default, --fim-qwen-3b-default, --fim-qwen-7b-default,
        --fim-qwen-7b-spec, --fim-qwen-14b-spec, --fim-qwen-30b-default, --gpt-oss-20b-default,
        --gpt-oss-120b-default, --vision-gemma-4b-default, --vision-gemma-12b-default,
        --embd-bge-small-en-default, --embd-e5-small-en-default, --embd-gte-small-default""",
    "a draft model needs the main model's vocabulary": "--spec-draft-replace --spec-replace X X",
    "a reply ends when its context is full; raise -c": "--context-shift",
    "control tokens are never printed": "-sp --special",
    "replies are always parsed; see --reasoning-format none": "--skip-chat-parsing",
    "infill prompts always start with the prefix": "--spm-infill",
    "each request sets embd_normalize for itself": "--embd-normalize X",
    "drafts are only accepted when they are right": "--spec-synth-len X, --spec-synth-rates X",
    "the server runs no tools and opens no tunnel": """
        --tools X, -ag --agent, --mcp-servers-config X, --mcp-servers-json X,
        --ui-mcp-proxy --webui-mcp-proxy, --connect""",
    "only the built-in web UI is served": "--path X LLAMA_ARG_STATIC_PATH",
    "prompts are never logged; /apply-template shows one": "--log-prompts-dir X",
}

# Variables that llama-server has renamed. Guides and compose files still have the old names.
RENAMED = {
    "LLAMA_CHAT_TEMPLATE_KWARGS": "LLAMA_ARG_CHAT_TEMPLATE_KWARGS",
    "LLAMA_OFFLINE": "LLAMA_ARG_OFFLINE",
    "LLAMA_LOG_FILE": "LLAMA_ARG_LOG_FILE",
    "LLAMA_LOG_COLORS": "LLAMA_ARG_LOG_COLORS",
    "LLAMA_LOG_PREFIX": "LLAMA_ARG_LOG_PREFIX",
    "LLAMA_LOG_TIMESTAMPS": "LLAMA_ARG_LOG_TIMESTAMPS",
    "LLAMA_LOG_VERBOSITY": "LLAMA_ARG_LOG_VERBOSITY",
    "LLAMA_ARG_WEBUI": "LLAMA_ARG_UI",
    "LLAMA_ARG_NO_WEBUI": "LLAMA_ARG_NO_UI",
    "LLAMA_ARG_KV_SPLIT": "LLAMA_ARG_KV_UNIFIED",  # despite its name, it set --kv-unified
    "LLAMA_ARG_SWA_CHECKPOINTS": "LLAMA_ARG_CTX_CHECKPOINTS",
    "LLAMA_ARG_MODEL_DRAFT": "LLAMA_ARG_SPEC_DRAFT_MODEL",
    "LLAMA_ARG_HFD_REPO": "LLAMA_ARG_SPEC_DRAFT_HF_REPO",
    "LLAMA_ARG_DRAFT_P_MIN": "LLAMA_ARG_SPEC_DRAFT_P_MIN",
}

UNSUPPORTED = _flags(NOTED, refused=False) + _flags(REFUSED, refused=True)
