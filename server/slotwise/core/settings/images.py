"""The projector through which a model sees, and where images may come from."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from slotwise.core.settings.flag import Count, FilePath, Limit, Section, flag, unset_below

ImageTokens = Annotated[Annotated[Limit, Field(le=16_384)] | None, unset_below(1)]


class Images(Section):
    """Images"""

    mmproj: FilePath | None = flag(None, "The projector's GGUF; -hf finds it by itself.", "-mm")
    mmproj_auto: bool = flag(True, "Use a projector, if there is one.", off="--no-mmproj")
    mmproj_offload: bool = flag(True, "Keep the projector on a GPU.")
    mmproj_device: str | None = flag(
        None, "The projector's device, or none; by default, the model's first.", "-mmdev"
    )
    image_min_tokens: ImageTokens = flag(
        None, "Enlarge an image to so many tokens; by default, as the projector says."
    )
    image_max_tokens: ImageTokens = flag(None, "Shrink an image to so many tokens; likewise.")
    image_cache: Count = flag(512, "MiB of RAM for the embeddings of recent images.")
    media_path: FilePath | None = flag(None, "The folder in which file:// URLs are looked up.")
    media_allow_private_urls: bool = flag(False, "Fetch images from private addresses too.")

    @property
    def projector(self) -> Path | None:
        return self.mmproj if self.mmproj_auto else None

    @model_validator(mode="after")
    def _check_image_tokens(self) -> Self:
        if self.image_max_tokens and (self.image_min_tokens or 0) > self.image_max_tokens:
            raise ValueError("--image-min-tokens is above --image-max-tokens")
        return self
