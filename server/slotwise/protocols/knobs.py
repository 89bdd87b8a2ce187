"""The fields that steer generation on every protocol, under llama-server's names.

A protocol's body extends `Knobs`. Every field may be null, which leaves the server's default.
"""

import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, TypeVar

from msgspec import Meta, structs

from slotwise.core.errors import RequestError
from slotwise.core.messages import ChatRequest, Constraint, Json
from slotwise.core.sampling import Options, Sampling, sampler_order
from slotwise.core.vocabulary import Vocabulary
from slotwise.protocols import limits
from slotwise.protocols.body import RequestBody
from slotwise.protocols.exchange import Generation, RawRequest, Serving

T = TypeVar("T")

# Bounded so that every value fits the 32 bits that it gets in llama.cpp.
Real = Annotated[float, Meta(ge=-1e9, le=1e9)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
Limit = Annotated[int, Meta(ge=-1, lt=2**31)]  # -1: no limit
Alternatives = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]
Choices = Annotated[int, Meta(ge=1, le=limits.CHOICES)]
Phrase = Annotated[str, Meta(max_length=limits.STOP_LENGTH)]
Stops = Annotated[tuple[Phrase, ...], Meta(max_length=limits.STOP_STRINGS)]
Breakers = Annotated[tuple[Phrase, ...], Meta(max_length=limits.DRY_BREAKERS)]
Bias = Real | bool  # false bans the token

RANDOM_SEED = 2**32 - 1
_PROBABILITIES = ("top_p", "min_p", "xtc_probability", "xtc_threshold")
_SHAPE = "use json_schema or a GBNF grammar"


class Knobs(RequestBody, kw_only=True):
    aliases: ClassVar = {
        "max_new_tokens": "max_tokens",
        "num_predict": "max_tokens",
        "random_seed": "seed",
        "repetition_penalty": "repeat_penalty",
        "mirostat_mode": "mirostat",
        "guided_json": "json_schema",
        "guided_grammar": "grammar",
    }
    unsupported: ClassVar = {
        "lora": "this server loads no adapters",
        "guided_choice": _SHAPE,
        "guided_regex": _SHAPE,
        "structured_outputs": _SHAPE,
    }

    stream: bool | None = None
    n_predict: Limit | None = None
    max_completion_tokens: Limit | None = None
    max_tokens: Limit | None = None
    min_tokens: Count | None = None
    n_cmpl: Choices | None = None
    n: Choices | None = None
    stop: Phrase | Stops | None = None
    json_schema: Json | None = None
    grammar: str | None = None

    seed: int | None = None
    temperature: Real | None = None
    dynatemp_range: Real | None = None
    dynatemp_exponent: Real | None = None
    top_k: Annotated[int, Meta(gt=-(2**31), lt=2**31)] | None = None
    top_p: Real | None = None
    min_p: Real | None = None
    typical_p: Real | None = None
    top_n_sigma: Real | None = None
    min_keep: Count | None = None
    xtc_probability: Real | None = None
    xtc_threshold: Real | None = None
    repeat_last_n: Limit | None = None
    repeat_penalty: Positive | None = None
    presence_penalty: Real | None = None
    frequency_penalty: Real | None = None
    dry_multiplier: Real | None = None
    dry_base: Real | None = None
    dry_allowed_length: Count | None = None
    dry_penalty_last_n: Limit | None = None
    dry_sequence_breakers: Breakers | None = None
    mirostat: Annotated[int, Meta(ge=0, le=2)] | None = None
    mirostat_tau: Real | None = None
    mirostat_eta: Real | None = None
    samplers: Phrase | Breakers | None = None
    logit_bias: dict[Phrase, Bias] | list[tuple[int | Phrase, Bias]] | None = None
    ignore_eos: bool | None = None

    post_sampling_probs: bool | None = None
    return_progress: bool | None = None
    sse_ping_interval: Real | None = None
    cache_prompt: bool | None = None
    cache_salt: str | None = None
    id_slot: Limit | None = None

    def generation(
        self, request: ChatRequest | RawRequest, serving: Serving, **options: Any
    ) -> Generation:
        """Put the request's values on the server's. `options` are further `Options` fields."""
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop or ()
        request = structs.replace(
            request,
            stop=tuple(filter(None, (*request.stop, *stop))) or serving.stop,
            constraint=self._constraint(request.constraint) or serving.constraint,
        )
        sampling, n = self._sampling(serving), self.n_cmpl or self.n or 1
        replies = n * len(request.prompts) if isinstance(request, RawRequest) else n
        if len(sampling.logit_bias) * replies > limits.JSON_VALUES:  # each reply gets a copy
            message = f"logit_bias: over {limits.JSON_VALUES} biases in all replies together"
            raise RequestError(message, param="logit_bias")
        return Generation(
            request,
            sampling,
            structs.replace(self._options(serving.options), **_given(options)),
            stream=bool(self.stream),
            n=n,
            ping_seconds=self.sse_ping_interval,
        )

    def _constraint(self, own: Constraint) -> Constraint | None:
        asked = [own] if own.schema is not None or own.gbnf else []
        if self.json_schema is not None:
            schema = self.json_schema or {"type": "object"}
            asked.append(Constraint(schema, param="json_schema", strict=False))
        if self.grammar:
            asked.append(Constraint(gbnf=self.grammar, param="grammar"))
        if len({(repr(each.schema), each.gbnf) for each in asked}) > 1:
            names = " and ".join(each.param for each in asked)
            raise RequestError(f"{names} cannot be used together", param=asked[-1].param)
        return asked[0] if asked else None

    def _options(self, defaults: Options) -> Options:
        max_tokens = first(self.n_predict, self.max_completion_tokens, self.max_tokens)
        values = {
            "max_tokens": None if max_tokens == -1 else max_tokens,
            "min_tokens": self.min_tokens,
            "post_sampling_probs": self.post_sampling_probs,
            "return_progress": self.return_progress and self.stream,
            "cache_prompt": self.cache_prompt,
            "cache_salt": self.cache_salt,
            "id_slot": None if self.id_slot == -1 else self.id_slot,
        }
        return structs.replace(defaults, **_given(values))

    def _sampling(self, serving: Serving) -> Sampling:
        """Values out of range are pulled in where llama-server does so."""
        values = _given({name: getattr(self, name) for name in Sampling.__struct_fields__})
        for name in _PROBABILITIES:
            if name in values:
                values[name] = min(max(values[name], 0.0), 1.0)
        if self.temperature is not None:
            values["temperature"] = max(self.temperature, 0.0)
        if self.dry_base is not None and self.dry_base < 1:
            del values["dry_base"]
        if self.seed is not None:
            values["seed"] = None if self.seed in (-1, RANDOM_SEED) else self.seed % 2**32
        if self.samplers is not None:
            try:
                values["samplers"] = sampler_order(self.samplers)  # a string is a row of letters
            except ValueError as error:
                raise RequestError(f"samplers: {error}", param="samplers") from None
        if self.logit_bias is not None:
            values["logit_bias"] = tuple(_biases(self.logit_bias, serving.vocabulary))
        return structs.replace(serving.sampling, **values)


def first(*values: T | None) -> T | None:
    """Of several names for one field, the first that was given."""
    return next((value for value in values if value is not None), None)


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _biases(
    biases: dict[str, Bias] | list[tuple[int | str, Bias]], vocabulary: Vocabulary
) -> Iterator[tuple[int, float]]:
    """A bias is for a token id, or for every token of a text."""
    if isinstance(biases, dict):
        biases = [(int(key) if key.isdecimal() else key, bias) for key, bias in biases.items()]
    if sum(len(key) if isinstance(key, str) else 1 for key, _ in biases) > limits.JSON_VALUES:
        raise RequestError("logit_bias: too much text", param="logit_bias")
    for key, bias in biases:
        if isinstance(key, str):
            tokens = vocabulary.tokenize(key, parse_special=False)
        else:
            tokens = [check_token(key, vocabulary, "logit_bias")]
        if bias is not True:
            yield from ((token, -math.inf if bias is False else bias) for token in tokens)


def check_token(token: int, vocabulary: Vocabulary, param: str) -> int:
    if not 0 <= token < vocabulary.size:
        message = f"{param}: token ids run from 0 to {vocabulary.size - 1}, got {token}"
        raise RequestError(message, param=param)
    return token
