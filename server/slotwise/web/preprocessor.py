"""Everything between a request and token ids.

It blocks, so it runs in threads. Whatever can be refused is refused here, before any header.
"""

import hashlib
import json
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from msgspec import structs

from slotwise.backend.vocabulary import Vocabulary
from slotwise.chat.frontend import ChatFrontend
from slotwise.chat.grammars import faults
from slotwise.chat.planner import plan_completion
from slotwise.chat.spec import ReplySpec
from slotwise.chat.tokens.encoding import refuse_hopeless
from slotwise.core.adapters import mix, salted
from slotwise.core.errors import ContextOverflow, FieldError, RequestError, StartupError
from slotwise.core.images import Image, Media
from slotwise.core.messages import ChatRequest, Prompt
from slotwise.core.sampling import Options
from slotwise.core.settings import Settings
from slotwise.core.stats import Bounds
from slotwise.decoding.matchers import validate_grammar
from slotwise.engine.messages import Job
from slotwise.protocols import limits
from slotwise.protocols.fields import check_token
from slotwise.protocols.writer import GenerationRequest, RawPrompt, ServingConfig

_MOST_COUNTED = 1 << 20  # tokens


class Preprocessor:
    def __init__(self, settings: Settings, path: Path) -> None:
        self.vocabulary = Vocabulary.load(path, settings.override_kv)
        self.chat = ChatFrontend(self.vocabulary, self.vocabulary.metadata, settings)
        self.serving = ServingConfig(
            model=settings.alias[0] if settings.alias else path.name,
            build=f"slotwise-{version('slotwise')}",
            vocabulary=self.vocabulary,
            sampling=settings.sampling(self.vocabulary.metadata),
            options=Options(max_tokens=settings.n_predict, cache_prompt=settings.cache_prompt),
            constraint=settings.constraint(),
            stop=settings.reverse_prompt,
        )
        faults.warm_up()
        try:
            validate_grammar(plan_completion(self.serving.constraint, ()), self.vocabulary)
        except RequestError as error:
            cause = error.message.removeprefix(f"{error.param}: ")
            raise StartupError(f"{self.serving.constraint.param}: {cause}") from None

    def jobs(self, generation: GenerationRequest, bounds: Bounds, owner: str) -> list[Job]:
        """One job for each reply. `owner` keeps one API key's cache from another's."""
        sampling, options = generation.sampling, generation.options
        if options.id_slot is not None and options.id_slot >= bounds.slots:
            reason = f"slots run from 0 to {bounds.slots - 1}, got {options.id_slot}"
            raise FieldError("id_slot", reason)
        if owner or options.cache_salt:
            salt = hashlib.sha256(json.dumps([owner, options.cache_salt]).encode()).hexdigest()
            options = structs.replace(options, cache_salt=salt)
        prompts, reply = self._prompts(structs.replace(generation, options=options), bounds.n_ctx)
        if generation.n * sum(prompt.image_bytes for prompt in prompts) > limits.IMAGES_BYTES:
            reason = f"over {limits.IMAGES_BYTES >> 20} MiB of images in all replies together"
            raise FieldError("n", reason)
        validate_grammar(reply, self.vocabulary)
        adapters = mix(bounds.adapters, generation.adapter_scales)
        options = structs.replace(options, cache_salt=salted(options.cache_salt, adapters))
        samplings = [sampling.nth(n) for n in range(generation.n)]
        return [Job(prompt, each, options, reply) for prompt in prompts for each in samplings]

    def _prompts(self, generation: GenerationRequest, n_ctx: int) -> tuple[list[Prompt], ReplySpec]:
        request, options = generation.request, generation.options
        if isinstance(request, ChatRequest):
            prompt, reply = self.chat.prepare(
                request, max_tokens=options.max_tokens, n_ctx=n_ctx, salt=options.cache_salt
            )
            return [prompt], reply
        if len(request.prompts) * generation.n > limits.CHOICES:
            raise FieldError("prompt", f"a request may ask for {limits.CHOICES} replies at most")
        prompts = [self._raw_prompt(prompt, request.images, n_ctx) for prompt in request.prompts]
        reply = plan_completion(request.constraint, request.stop)
        return prompts, structs.replace(reply, lines=request.lines)

    def _raw_prompt(self, pieces: RawPrompt, images: Mapping[str, Image], n_ctx: int) -> Prompt:
        if not (images and any(isinstance(piece, Media) for piece in pieces)):
            return Prompt(self.tokens(pieces, n_ctx))
        tokens: list[int] = []
        placed = []
        for index, piece in enumerate(pieces):
            if isinstance(piece, Media):
                placed.append(images[piece.at].append_to(tokens))
            else:
                refuse_hopeless(str(piece), self.vocabulary, n_ctx)
                tokens += self.tokenize([piece], "prompt", add_special=index == 0)
            if len(tokens) >= n_ctx:
                raise ContextOverflow(len(tokens), n_ctx)
        return Prompt(tokens, images=tuple(placed))

    def count(self, request: ChatRequest) -> int:
        """The length of a chat prompt, whether or not it fits; for a huge one, an estimate."""
        try:
            prompt, _ = self.chat.prepare(request, max_tokens=None, n_ctx=_MOST_COUNTED)
        except ContextOverflow as overflow:
            return overflow.n_prompt_tokens
        return len(prompt.tokens)

    def tokens(self, prompt: RawPrompt, n_ctx: int, param: str = "prompt") -> list[int]:
        """The ids of a prompt, which leave room in `n_ctx` for at least one more."""
        for piece in prompt:
            if isinstance(piece, str):
                refuse_hopeless(piece, self.vocabulary, n_ctx)
        tokens = self.tokenize(prompt, param, add_special=True, most=n_ctx)
        if len(tokens) >= n_ctx:
            raise ContextOverflow(len(tokens), n_ctx)
        if not tokens:
            raise FieldError(param, "there is no token to start from")
        return tokens

    def tokenize(
        self,
        prompt: RawPrompt,
        param: str,
        *,
        add_special: bool,
        parse_special: bool = True,
        most: int | None = None,
    ) -> list[int]:
        """Past `most` tokens, the rest of the text is left out."""
        tokens: list[int] = []
        for position, piece in enumerate(prompt):
            if isinstance(piece, int):
                tokens.append(check_token(piece, self.vocabulary, param))
            elif most is None or len(tokens) < most:
                tokens += self.vocabulary.tokenize(
                    piece, add_special=add_special and position == 0, parse_special=parse_special
                )
        return tokens
