"""Which drafter the files hold, and whether it fits the model. llama.cpp aborts on a misfit."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from slotwise.backend.overrides import as_metadata
from slotwise.core.errors import StartupError
from slotwise.core.metadata import hyperparameter
from slotwise.core.settings import ModelSettings
from slotwise.models.header import read_headers

# For each kind of drafter, the names that --spec-type has for it.
SPEC_TYPES = {
    "model": ("draft-simple",),
    "mtp": ("draft-mtp",),
    "assistant": ("draft-mtp",),
    "eagle3": ("draft-eagle3",),
    "dflash": ("draft-dflash",),
    "dflash2": ("draft-dflash2", "draft-dflash"),
    "dspark": ("draft-dspark", "draft-dflash"),
}
# Where the head is known to work as `decoding.draft_model` drives it. Others need to be asked for.
MTP_ARCHITECTURES = ("qwen35", "qwen35moe")
DEFAULT_BLOCK = 16  # tokens


class DrafterFile(NamedTuple):
    kind: str
    path: Path | None = None  # none for the head in the model's own file
    layers: tuple[int, ...] = ()  # of the model, whose inputs it reads
    block: int = 0  # the longest draft, if it guesses all of it in one pass

    @property
    def is_head(self) -> bool:
        """Whether it runs as llama.cpp's MTP context."""
        return self.kind in ("mtp", "assistant")

    @property
    def takes_rows(self) -> bool:
        """Whether its batches carry a hidden row beside each token."""
        return self.is_head or self.kind == "eagle3"

    @property
    def stands_alone(self) -> bool:
        """Whether it reads tokens alone, and nothing that the model computes."""
        return self.kind == "model"

    @property
    def borrows_cells(self) -> bool:
        """Whether it attends to the model's KV cache, and so has none."""
        return self.kind == "assistant"


class MergedHeader(NamedTuple):
    """What the headers of a model's files say."""

    path: Path
    metadata: Mapping[str, Any]
    tensors: frozenset[str]

    @classmethod
    def read(cls, path: Path, overrides: Mapping[str, str] | None = None) -> "MergedHeader":
        headers = read_headers(path)
        names = frozenset(tensor.name for header in headers for tensor in header.tensors)
        return cls(path, {**headers[0].metadata, **(overrides or {})}, names)

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def get(self, key: str, default: Any = None) -> Any:
        return hyperparameter(self.metadata, key, default)

    def count(self, key: str, default: int = 0) -> int:
        try:
            return int(self.get(key, default))
        except (TypeError, ValueError, OverflowError):
            raise StartupError(f"{self.path} is damaged: its {key} is no number") from None

    @property
    def n_mtp_heads(self) -> int:
        """As declared. Tools that strip a head often leave its key."""
        return self.count("nextn_predict_layers")

    @property
    def has_mtp_head(self) -> bool:
        last = f"blk.{self.count('block_count') - 1}.nextn."
        return self.n_mtp_heads > 0 and any(name.startswith(last) for name in self.tensors)

    @property
    def kind(self) -> str:
        if self.architecture == "dflash":
            if "markov_w1.weight" in self.tensors:
                return "dspark"
            return "dflash2" if "selector_hidden.weight" in self.tensors else "dflash"
        if self.has_mtp_head and not any(name.startswith("blk.0.") for name in self.tensors):
            return "mtp"
        return {"eagle3": "eagle3", "gemma4-assistant": "assistant"}.get(self.architecture, "model")


class Found(NamedTuple):
    drafter: DrafterFile | None = None
    warning: str | None = None


def find(settings: ModelSettings, path: Path) -> Found:
    """The drafter that --spec-type names, or else the one that `auto` may use."""
    model = MergedHeader.read(path, as_metadata(settings.override_kv))
    if model.kind != "model":
        raise StartupError(f"{path} is a drafter; pass it to -md, and its model to -m")
    asked = settings.named_drafter
    if not settings.wants_drafter or settings.embeddings:
        return Found()
    if settings.spec_draft_model:
        return Found(_separate(MergedHeader.read(settings.spec_draft_model), model, asked))
    if asked and asked != "draft-mtp":
        raise StartupError(f"--spec-type {asked} needs its drafter's file: give -md or -hfd")
    if not asked and (model.n_mtp_heads != 1 or model.architecture not in MTP_ARCHITECTURES):
        return Found()
    _check_heads(model, "this model")
    if not model.has_mtp_head:
        return Found(warning=f"{path} declares an MTP head but lacks its tensors; running without")
    return Found(DrafterFile("mtp"))


def _separate(draft: MergedHeader, model: MergedHeader, asked: str | None) -> DrafterFile:
    kind = (
        "mtp"
        if asked == "draft-mtp" and draft.kind == "model" and draft.has_mtp_head
        else draft.kind
    )
    if asked and asked not in SPEC_TYPES[kind]:
        raise StartupError(f"{draft.path} is for --spec-type {SPEC_TYPES[kind][0]}, not {asked}")
    if kind == "model":
        return DrafterFile(kind, draft.path)
    if kind == "mtp":
        _check_heads(draft, str(draft.path))
    if "lilicorr.hidden_size" in draft.metadata:
        raise StartupError(f"{draft.path} is a LiliCorr drafter, which slotwise cannot run")
    if cause := _misfit(kind, draft, model):
        raise StartupError(f"{draft.path} was not made for this model: {cause}")
    layers = tuple(draft.get("target_layers", ()))
    if draft.architecture != "dflash":
        return DrafterFile(kind, draft.path, layers)
    if "tokenizer.ggml.mask_token_id" not in draft.metadata:
        raise StartupError(f"{draft.path} is damaged: it names no mask token")
    from_anchor = kind == "dspark" and draft.get("sample_from_anchor", True)
    block = draft.count("block_size", DEFAULT_BLOCK) - (0 if from_anchor else 1)
    return DrafterFile(kind, draft.path, layers, max(block, 1))


def _check_heads(file: MergedHeader, name: str) -> None:
    if file.n_mtp_heads != 1:
        raise StartupError(
            f"--spec-type draft-mtp needs one MTP head; {name} has {file.n_mtp_heads}"
        )


def _misfit(kind: str, draft: MergedHeader, model: MergedHeader) -> str | None:
    width_key = {"assistant": "embedding_length_out", "eagle3": "target_hidden_size"}
    width = draft.count(width_key.get(kind, "embedding_length"))
    tokens = [len(it.metadata.get("tokenizer.ggml.tokens", ())) for it in (draft, model)]
    pairs = {"width": (width, model.count("embedding_length")), "vocabulary size": tuple(tokens)}
    if kind == "eagle3" and not {"token_embd.weight", "output.weight"} <= draft.tensors:
        pairs["own width"] = draft.count("embedding_length"), width  # it borrows the model's
    if kind == "assistant":
        if model.architecture != "gemma4":
            return f"it assists gemma4, and the model is {model.architecture}"
        for key in "attention.key_length", "attention.key_length_swa":
            pairs[key] = draft.count(key), model.count(key)
    for name, (theirs, ours) in pairs.items():
        if theirs != ours:
            return f"its {name} is {theirs}, and the model's is {ours}"
    layers, depth = draft.get("target_layers", ()), model.count("block_count") - model.n_mtp_heads
    if not isinstance(layers, tuple) or any(it not in range(depth + 1) for it in layers):
        return f"it reads layers {layers}, and the model has {depth}"
    return None
