"""The models that a server offers, as its flags, its folder and its preset file describe them."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from slotwise.core.settings import Settings

Kind = Literal["text", "embedding", "reranking"]
SpecSource = Literal["flags", "models_dir", "preset"]


class ModelSpec(NamedTuple):
    name: str
    settings: Settings  # whose first alias is the name
    source: SpecSource = "flags"
    load_on_startup: bool = False
    stop_timeout: float = 10  # seconds that its replies get to finish when it is told to unload
    shares_ram: bool = True  # its --cache-ram is the server's, and not its own


Catalogue = Callable[[], list[ModelSpec]]  # each call reads the folder and the file again
