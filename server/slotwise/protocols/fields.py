"""The request fields that several protocols share, under llama-server's names and others'.

A protocol's body extends `GenerationFields`. A null leaves the server's default.
"""

import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from msgspec import Meta, Struct, structs

from slotwise.core.errors import FieldError, RequestError
from slotwise.core.messages import ChatRequest, Constraint, Json, Thinking
from slotwise.core.sampling import Options, Sampling, sampler_order
from slotwise.core.vocabulary import Vocabulary
from slotwise.protocols import limits
from slotwise.protocols.adapters import AdaptedBody
from slotwise.protocols.body import missing
from slotwise.protocols.writer import GenerationRequest, RawRequest, ServingConfig

T = TypeVar("T")

# Bounded so that every value fits the 32 bits that it gets in llama.cpp.
Real = Annotated[float, Meta(ge=-1e9, le=1e9)]
PositiveReal = Annotated[float, Meta(gt=0, le=1e9)]
NonNegative = Annotated[int, Meta(ge=0, lt=2**31)]
CountOrNoLimit = Annotated[int, Meta(ge=-1, lt=2**31)]
TopLogprobs = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]
ChoiceCount = Annotated[int, Meta(ge=1, le=limits.CHOICES)]
ShortText = Annotated[str, Meta(max_length=limits.STOP_LENGTH)]
StopStrings = Annotated[tuple[ShortText, ...], Meta(max_length=limits.STOP_STRINGS)]
ShortTexts = Annotated[tuple[ShortText, ...], Meta(max_length=limits.DRY_BREAKERS)]
TokenBias = Real | bool  # false bans the token

RANDOM_SEED = 2**32 - 1
_PROBABILITIES = ("top_p", "min_p", "xtc_probability", "xtc_threshold")
_USE_GRAMMAR = "use json_schema or a GBNF grammar"
_THINKING_SWITCHES = {"enabled": True, "on": True, "disabled": False, "off": False, "auto": None}


class GenerationFields(AdaptedBody, kw_only=True):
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
        "guided_choice": _USE_GRAMMAR,
        "guided_regex": _USE_GRAMMAR,
        "structured_outputs": _USE_GRAMMAR,
    }

    stream: bool | None = None
    n_predict: CountOrNoLimit | None = None
    max_completion_tokens: CountOrNoLimit | None = None
    max_tokens: CountOrNoLimit | None = None
    min_tokens: NonNegative | None = None
    n_cmpl: ChoiceCount | None = None
    n: ChoiceCount | None = None
    stop: ShortText | StopStrings | None = None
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
    min_keep: NonNegative | None = None
    xtc_probability: Real | None = None
    xtc_threshold: Real | None = None
    repeat_last_n: CountOrNoLimit | None = None
    repeat_penalty: PositiveReal | None = None
    presence_penalty: Real | None = None
    frequency_penalty: Real | None = None
    dry_multiplier: Real | None = None
    dry_base: Real | None = None
    dry_allowed_length: NonNegative | None = None
    dry_penalty_last_n: CountOrNoLimit | None = None
    dry_sequence_breakers: ShortTexts | None = None
    mirostat: Annotated[int, Meta(ge=0, le=2)] | None = None
    mirostat_tau: Real | None = None
    mirostat_eta: Real | None = None
    adaptive_target: Real | None = None
    adaptive_decay: Annotated[float, Meta(ge=0, le=0.99)] | None = None
    samplers: ShortText | ShortTexts | None = None
    logit_bias: dict[ShortText, TokenBias] | list[tuple[int | ShortText, TokenBias]] | None = None
    ignore_eos: bool | None = None

    sse_ping_interval: Real | None = None
    cache_prompt: bool | None = None
    cache_salt: str | None = None
    id_slot: CountOrNoLimit | None = None

    def generation(
        self, request: ChatRequest | RawRequest, serving: ServingConfig, **options: Any
    ) -> GenerationRequest:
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
            reason = f"over {limits.JSON_VALUES} biases in all replies together"
            raise FieldError("logit_bias", reason)
        merged, stream = self._options(serving.options, options), bool(self.stream)
        ping, scales = self.sse_ping_interval, self.adapter_scales(serving.adapter_scales)
        return GenerationRequest(request, sampling, merged, stream, n, ping, scales)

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

    def _options(self, defaults: Options, further: dict[str, Any]) -> Options:
        max_tokens = first_given(self.n_predict, self.max_completion_tokens, self.max_tokens)
        values = {
            "max_tokens": None if max_tokens == -1 else max_tokens,
            "min_tokens": self.min_tokens,
            "cache_prompt": self.cache_prompt,
            "cache_salt": self.cache_salt,
            "id_slot": None if self.id_slot == -1 else self.id_slot,
        }
        return structs.replace(defaults, **_given(values) | _given(further))

    def _sampling(self, serving: ServingConfig) -> Sampling:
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
                raise FieldError("samplers", str(error)) from None
        if self.logit_bias is not None:
            values["logit_bias"] = tuple(_biases(self.logit_bias, serving.vocabulary))
        sampling = structs.replace(serving.sampling, **values)
        # Each stage takes time for every token, and setting up DRY takes a scan of the vocabulary.
        asked = sampling.stages if self.samplers else []
        if len(asked) > limits.SAMPLERS or asked.count("dry") > 2:
            raise FieldError("samplers", f"{limits.SAMPLERS} may be in use at most, and dry twice")
        return sampling


def first_given(*values: T | None) -> T | None:
    """Of several names for one field, the first that was given."""
    return next((value for value in values if value is not None), None)


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _biases(
    biases: dict[str, TokenBias] | list[tuple[int | str, TokenBias]], vocabulary: Vocabulary
) -> Iterator[tuple[int, float]]:
    """A bias is for a token id, or for every token of a text."""
    if isinstance(biases, dict):
        biases = [(int(key) if key.isdecimal() else key, bias) for key, bias in biases.items()]
    if sum(len(key) if isinstance(key, str) else 1 for key, _ in biases) > limits.JSON_VALUES:
        raise FieldError("logit_bias", "too much text")
    for key, bias in biases:
        if isinstance(key, str):
            tokens = vocabulary.tokenize(key, parse_special=False)
        else:
            tokens = [check_token(key, vocabulary, "logit_bias")]
        if bias is not True:
            yield from ((token, -math.inf if bias is False else bias) for token in tokens)


def check_token(token: int, vocabulary: Vocabulary, param: str) -> int:
    if not 0 <= token < vocabulary.size:
        raise FieldError(param, f"token ids run from 0 to {vocabulary.size - 1}, got {token}")
    return token


class ThinkingOptions(Struct):
    """Anthropic's `thinking`, which others have adopted, or OpenAI's `reasoning`."""

    type: Literal["enabled", "disabled", "adaptive", "auto", "between_tools"] | None = None
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: CountOrNoLimit | None = None
    max_tokens: CountOrNoLimit | None = None  # OpenRouter's name for it
    display: str | None = None  # on Messages
    summary: str | None = None  # on Responses
    generate_summary: str | None = None  # its earlier name

    def read(self) -> Thinking:
        enabled = _THINKING_SWITCHES.get(self.type or "", self.enabled)
        if enabled is False:
            return Thinking(enabled)
        budget = first_given(self.budget_tokens, self.max_tokens)
        return Thinking(enabled, self.effort or None, budget)


ThinkingField = bool | str | ThinkingOptions | None  # a string is a switch or an effort


def read_thinking(field: ThinkingField) -> Thinking:
    if isinstance(field, ThinkingOptions):
        return field.read()
    if not isinstance(field, str):
        return Thinking(field)
    if field in _THINKING_SWITCHES:
        return Thinking(_THINKING_SWITCHES[field])
    return Thinking(effort=field or None)


class NamedSchema(Struct):
    name: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class AnswerFormat(NamedSchema, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: NamedSchema | None = None  # chat completions nest the fields in this

    def read(self, param: str, schema_at: str = "schema") -> Constraint:
        named = self.json_schema or self
        schema = first_given(named.schema, self.schema)
        if schema is None and self.type == "json_schema":
            raise missing(f"{param}.{schema_at}")
        if self.type == "text" or (self.type is None and schema is None):
            return Constraint()
        return Constraint(schema or {"type": "object"}, param=param, strict=bool(named.strict))
