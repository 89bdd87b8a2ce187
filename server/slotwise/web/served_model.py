"""One model: its settings, its vocabulary and template in this process, and its worker.

The vocabulary is read apart from the weights. So a request is checked and tokenized before any
model makes way for it, and its stream can start while it waits.
"""

import asyncio
import logging
import time
from pathlib import Path
from typing import Literal

from cachetools import LRUCache

from slotwise.core import logs
from slotwise.core.catalogue import Kind, ModelSpec
from slotwise.core.errors import RequestError, StartupError
from slotwise.core.files import stamp
from slotwise.core.images import ImageShape, Size
from slotwise.core.stats import Bounds
from slotwise.engine.client import EngineClient, MakeRoom
from slotwise.models import kinds
from slotwise.models.header import read_header
from slotwise.models.layout import DEFAULT_SLOTS
from slotwise.models.resolve import located
from slotwise.web.preprocessor import Preprocessor
from slotwise.web.threads import detached

log = logging.getLogger(__name__)

# A sleeping model was unloaded for being idle, and wakes even with --no-models-autoload.
ModelStatus = Literal["unloaded", "loading", "loaded", "sleeping"]
Lease = asyncio.Future[None]  # done once its request may use the worker

_WORK = {"text": "generates text", "embedding": "gives embeddings", "reranking": "reranks"}
_FLAGS = {"text": "--no-embeddings", "embedding": "--embeddings", "reranking": "--reranking"}
_CAPPED = (
    "-c %d: a request can hold only %d tokens, since the model was trained on %d. "
    "Some models can be stretched, with --rope-scaling yarn --rope-scale N"
)


class ServedModel:
    preprocessor: Preprocessor  # while it `is_read`

    def __init__(self, spec: ModelSpec, label: str, path: Path | None = None) -> None:
        """`label` marks its log lines and metrics. Without a `path`, its file is yet to find."""
        self.spec, self.name, self.label = spec, spec.name, label
        self.settings, self.path = spec.settings, path
        self.adapter_scales = spec.settings.lora_scales  # for requests that give none
        self.engine = EngineClient(self._read)
        self.status: ModelStatus = "unloaded"
        self.failure: str | None = None  # why it last failed to load or to stay up
        self.waiting: set[Lease] = set()
        self.users: set[Lease] = set()
        self.last_used = self.last_asked = time.monotonic()
        self.queued_tokens = 0  # in the prompts of running and waiting replies
        self.n_ctx_train: int | None = None
        self.n_vocab = 0
        # An agent sends all its screenshots again with every step. By projector and size:
        self.image_shapes = LRUCache[tuple[str, Size], ImageShape | str](4096)
        self._given = spec.settings  # with nothing read from the file
        self._expected = Bounds(0, 0, 0)
        self._file: tuple[int, ...] | None = None  # the stamp of what the preprocessor has read
        self._reading = asyncio.Lock()

    @property
    def kind(self) -> Kind:
        return kinds.kind_of(self.settings)

    @property
    def has_vision(self) -> bool:
        """With -hf, that is known once the model has been located."""
        return self.settings.projector is not None and self.kind == "text"

    @property
    def is_stray(self) -> bool:
        """A file of the folder with no vocabulary to be read: an adapter, or half a download."""
        return self.spec.source == "models_dir" and not self.n_vocab

    @property
    def is_read(self) -> bool:
        return self._file is not None

    @property
    def has_served(self) -> bool:
        """Whether a worker has loaded this very file, so that `engine.served` describes it."""
        return self.is_read and self.engine.file == self._file

    @property
    def bounds(self) -> Bounds:
        """Until the planner has had its say, the most that they can be."""
        return self.engine.served.bounds if self.has_served else self._expected

    @property
    def pending(self) -> int:
        return self.engine.pending + len(self.waiting)

    def require(self, kind: Kind) -> None:
        if self.kind != kind:
            message = f"{self.name} {_WORK[self.kind]}, and this route needs a model that"
            raise RequestError(f"{message} {_WORK[kind]} (see {_FLAGS[kind]})", status=501)

    def inspect(self, path: Path) -> None:
        """Learn what the file's header tells. It blocks."""
        header = read_header(path)
        settings = kinds.recognised(self._given, header)
        metadata = kinds.metadata_of(settings, header)
        architecture = metadata.get("general.architecture")
        trained = header.metadata.get(f"{architecture}.context_length")
        if settings.embeddings:
            n_ctx = kinds.longest_input(settings, metadata)
        else:
            n_ctx = settings.ctx_size or settings.stretched(trained or 0)
        n_embd = header.metadata.get(f"{architecture}.embedding_length", 1)
        digests = ("",) * len(settings.lora)
        self._expected = Bounds(n_ctx, settings.parallel or DEFAULT_SLOTS, n_embd, digests)
        self.settings, self.n_ctx_train = settings, trained
        self.n_vocab = len(header.metadata.get("tokenizer.ggml.tokens", ()))

    async def read(self) -> None:
        """Have the vocabulary that goes with the worker, or else with the file as it is now."""
        self.last_asked = time.monotonic()
        if self.engine.state == "restarting" and self._is_outdated:
            await self.engine.restarted()
        elif self.engine.state in ("loading", "stopped"):
            try:
                await self.locate()
                await self._read()
            except StartupError as error:
                raise self.fail(error) from None

    def forget(self) -> None:
        """Free the vocabulary of a model that is not in use."""
        if self.is_read:
            del self.preprocessor
            self._file = None

    async def start(self, make_room: MakeRoom | None) -> None:
        path = await self.locate()
        await self.engine.start(self._given, path, make_room)
        self.failure = None
        self._warn_if_capped()

    def _warn_if_capped(self) -> None:
        settings, served = self._given, self.engine.served
        asked = (settings.ctx_size or 0) // (settings.parallel or 1)
        if self.kind == "text" and asked > served.n_ctx >= served.n_ctx_train:
            with logs.about(self.label):
                log.warning(_CAPPED, settings.ctx_size, served.n_ctx, served.n_ctx_train)

    def fail(self, error: Exception) -> RequestError:
        """One that has loaded before may well do so again, so its clients are told to retry."""
        self.failure = str(error)
        again, status = (" again", 503) if self.engine.file else ("", 500)
        return RequestError(f"{self.name} could not be loaded{again}: {error}", status=status)

    async def locate(self) -> Path:
        async with self._reading:
            if self.path is None:
                with logs.about(self.label):
                    self._given, self.path = await detached(located, self._given)
            return self.path

    @property
    def _is_outdated(self) -> bool:
        assert self.path is not None
        return not self.is_read or stamp(self.path) not in (self._file, None)

    async def _read(self) -> None:
        async with self._reading:
            if self.path and self._is_outdated:
                file = stamp(self.path)
                with logs.about(self.label):
                    await detached(self.inspect, self.path)
                    self.preprocessor = await detached(Preprocessor, self.settings, self.path)
                self._file = file
