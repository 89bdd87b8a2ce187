"""A GGUF's metadata."""

from collections.abc import Mapping
from typing import Any


def hyperparameter(metadata: Mapping[str, Any], name: str, default: Any = None) -> Any:
    """The value of a key that starts with the model's architecture."""
    return metadata.get(f"{metadata.get('general.architecture')}.{name}", default)
