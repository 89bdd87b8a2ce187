"""What a projector takes. libmtmd sizes one only by loading it, so this works from its header."""

from collections import Counter

from slotwise.backend import devices
from slotwise.core.settings import ModelSettings
from slotwise.models.header import GgufHeader
from slotwise.models.plan.machine import RAM, Machine

# For kinds that take an image at its own size: libmtmd's defaults for the patches along a token's
# side, and for the most tokens. The others cut an image into tiles of one size.
_DEFAULTS = {
    "qwen2vl_merger": (2, 4096),
    "qwen2.5vl_merger": (2, 4096),
    "qwen3vl_merger": (2, 4096),
    "gemma4v": (3, 1120),
    "pixtral": (1, 1024),
}


def projector_memory(header: GgufHeader, settings: ModelSettings, machine: Machine) -> Counter[str]:
    """Its weights, and the compute buffer for the largest image that the settings let through."""
    n_patches, width = _most_patches(header, settings), _number(header, "embedding_length")
    pixels = 3 * _number(header, "patch_size") ** 2
    attention, feed_forward = 6 * width, 2 * width + _number(header, "feed_forward_length")
    if settings.flash_attn == "off":
        attention += width + n_patches * _number(header, "attention.head_count")
    compute = 4 * n_patches * (pixels + max(attention, feed_forward))
    gpu = devices.for_projector(machine.gpus, settings)
    return Counter({gpu.name if gpu else RAM: sum(it.size for it in header.tensors) + compute})


def _most_patches(header: GgufHeader, settings: ModelSettings) -> int:
    kind = header.metadata.get("clip.vision.projector_type")
    merge, n_tokens = _DEFAULTS.get(str(kind or header.metadata.get("clip.projector_type")), (1, 0))
    merge = _number(header, "spatial_merge_size") or merge
    patch = _number(header, "patch_size") or 1
    n_tokens = _number(header, "image_max_pixels") // (patch * merge) ** 2 or n_tokens
    if not n_tokens:
        return (_number(header, "image_size") // patch) ** 2
    return (settings.image_max_tokens or n_tokens) * merge**2


def _number(header: GgufHeader, name: str) -> int:
    """0 if it is missing or damaged, which loading will report."""
    value = header.metadata.get(f"clip.vision.{name}")
    return value if isinstance(value, int) and value > 0 else 0
