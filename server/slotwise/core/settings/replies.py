"""What a request gets when it does not say otherwise."""

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from slotwise.core.errors import StartupError
from slotwise.core.files import read_text
from slotwise.core.messages import Constraint
from slotwise.core.sampling import Sampling, sampler_order
from slotwise.core.settings.flag import (
    Count,
    FilePath,
    Flag,
    Int,
    JsonObject,
    Limit,
    Section,
    Share,
    Switch,
    meaning,
    split,
    unset_below,
)

# Where the names in a GGUF's general.sampling.* differ from ours.
GGUF_NAMES = {
    "sequence": "samplers",
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
}


def _samplers(names: tuple[str, ...]) -> tuple[str, ...]:
    """A lone word that names no sampler may be a row of letters."""
    try:
        return sampler_order(names)
    except ValueError:
        if len(names) == 1:
            with contextlib.suppress(ValueError):
                return sampler_order(names[0])
        raise


def _bias(text: Any) -> Any:
    if not isinstance(text, str):
        return text
    if match := re.fullmatch(r"(\d+)([+-][\d.].*|-inf)", text, re.IGNORECASE):
        return match.groups()
    raise ValueError("expected TOKEN+BIAS or TOKEN-BIAS, such as 15043+1")


def _breakers(texts: tuple[str, ...]) -> tuple[str, ...]:
    return () if "none" in texts else texts


Bias = Annotated[tuple[Count, Annotated[float, Field(allow_inf_nan=True)]], BeforeValidator(_bias)]
Seed = Annotated[
    Annotated[int, Field(ge=-1, lt=2**32)] | None,
    AfterValidator(lambda seed: None if seed in (-1, 2**32 - 1) else seed),
]


class Samplers(Section):
    """Sampling"""

    n_predict: Annotated[
        Int | None, unset_below(0), Flag("The most tokens in a reply.", "-n --predict")
    ] = None
    seed: Annotated[Seed, Flag("The random seed; by default, new for each request.", "-s")] = None
    temperature: Annotated[float | None, Flag("0 is greedy.", "--temp")] = None
    top_k: Annotated[Int | None, Flag("Keep the N likeliest tokens; 0 is off.")] = None
    top_p: Annotated[Share | None, Flag("Keep this much probability; 1 is off.")] = None
    min_p: Annotated[
        Share | None, Flag("Drop tokens below this share of the likeliest; 0 is off.")
    ] = None
    typical_p: Annotated[Share | None, Flag("Typical sampling; 1 is off.", "--typical")] = None
    top_n_sigma: Annotated[
        float | None, Flag("Keep logits within N deviations of the top; -1 is off.", "--top-nsigma")
    ] = None
    xtc_probability: Annotated[Share | None, Flag("How often XTC drops top choices.")] = None
    xtc_threshold: Annotated[Share | None, Flag("What XTC counts as a top choice.")] = None
    repeat_last_n: Annotated[Limit | None, Flag("Tokens that penalties see; -1 is all.")] = None
    repeat_penalty: Annotated[
        Annotated[float, Field(gt=0)] | None, Flag("Divides a repeated token's logit; 1 is off.")
    ] = None
    presence_penalty: Annotated[float | None, Flag("Subtracted from a token once seen.")] = None
    frequency_penalty: Annotated[float | None, Flag("Subtracted for each time seen.")] = None
    dry_multiplier: Annotated[float | None, Flag("The strength of DRY; 0 is off.")] = None
    dry_base: Annotated[
        Annotated[float, Field(ge=1)] | None, Flag("How fast DRY grows with a repeat's length.")
    ] = None
    dry_allowed_length: Annotated[Count | None, Flag("The longest repeat DRY allows.")] = None
    dry_penalty_last_n: Annotated[Limit | None, Flag("Tokens that DRY sees; -1 is all.")] = None
    dry_sequence_breakers: Annotated[
        Annotated[tuple[str, ...], AfterValidator(_breakers)] | None,
        Flag("Text that ends a repeat, or none.", "--dry-sequence-breaker", repeat=True),
    ] = None
    dynatemp_range: Annotated[float | None, Flag("How far entropy moves the temperature.")] = None
    dynatemp_exponent: Annotated[
        float | None, Flag("The curve of that movement.", "--dynatemp-exp")
    ] = None
    mirostat: Annotated[
        Annotated[int, Field(ge=0, le=2)] | None, Flag("The Mirostat version; 0 is off.")
    ] = None
    mirostat_eta: Annotated[float | None, Flag("Mirostat's learning rate.", "--mirostat-lr")] = None
    mirostat_tau: Annotated[float | None, Flag("Mirostat's entropy.", "--mirostat-ent")] = None
    samplers: Annotated[
        Annotated[tuple[str, ...], split(";"), AfterValidator(_samplers)] | None,
        Flag(
            "The samplers in order: names between semicolons, or llama-server's letters.",
            "--sampler-seq --sampling-seq",
        ),
    ] = None
    logit_bias: Annotated[
        tuple[Bias, ...], Flag("TOKEN+BIAS or TOKEN-BIAS, by token id.", "-l", repeat=True)
    ] = ()
    ignore_eos: Annotated[bool, Flag("Never choose an end token.")] = False

    def sampling(self, metadata: Mapping[str, str]) -> Sampling:
        """Each value from its flag, else the GGUF's general.sampling.*, else llama-server's."""
        values: dict[str, Any] = {}
        for key, text in metadata.items():
            section, _, name = key.rpartition(".")
            if section == "general.sampling":
                with contextlib.suppress(ValidationError):  # a bad hint must not stop a model
                    values |= Samplers.model_validate({GGUF_NAMES.get(name, name): text})._given()
        return Sampling(**values | self._given())

    def _given(self) -> dict[str, Any]:
        return self.model_dump(include=set(Sampling.__struct_fields__), exclude_defaults=True)


class Chat(Section):
    """Chat, reasoning and structured output"""

    chat_template: Annotated[str | None, Flag("A built-in template's name, or Jinja text.")] = None
    chat_template_file: Annotated[FilePath | None, Flag("A file with a Jinja template.")] = None
    chat_template_kwargs: Annotated[
        JsonObject, Flag("Variables for the template, as a JSON object.")
    ] = Field(default_factory=dict)
    chat_format: Annotated[
        str | None, Flag("The model's output format; by default, found from the template.")
    ] = None
    prefill_assistant: Annotated[bool, Flag("Continue a last assistant message.")] = True
    reasoning: Annotated[Switch, Flag("Whether the model thinks first.", "-rea")] = "auto"
    reasoning_format: Annotated[
        Literal["none", "deepseek", "deepseek-legacy"],
        meaning(auto="deepseek"),
        Flag("Thoughts go in content, in reasoning_content, or in both.", env="LLAMA_ARG_THINK"),
    ] = "deepseek"
    reasoning_effort: Annotated[
        str | None, meaning(default=None), Flag("How hard to think: none, low, medium, high.")
    ] = None
    reasoning_budget: Annotated[
        Limit, Flag("The most tokens of thought; -1 is unlimited.", env="LLAMA_ARG_THINK_BUDGET")
    ] = -1
    reasoning_budget_message: Annotated[
        str,
        Flag("Text that closes a thought at its budget.", env="LLAMA_ARG_THINK_BUDGET_MESSAGE"),
    ] = ""
    reasoning_preserve: Annotated[
        bool | None, Flag("Keep earlier turns' thoughts, in templates that offer the choice.")
    ] = None
    reverse_prompt: Annotated[
        tuple[str, ...], Flag("A stop string for requests that give none.", "-r", repeat=True)
    ] = ()
    grammar: Annotated[str | None, Flag("A GBNF grammar for requests that give no shape.")] = None
    grammar_file: Annotated[FilePath | None, Flag("A file with that grammar.")] = None
    json_schema: Annotated[JsonObject | None, Flag("A JSON schema, likewise.", "-j")] = None
    json_schema_file: Annotated[FilePath | None, Flag("A file with that schema.", "-jf")] = None

    def constraint(self) -> Constraint:
        """The shape that the flags give to answers, with the flag or file to blame."""
        given = []
        if self.grammar:
            given.append(Constraint(gbnf=self.grammar, param="--grammar"))
        if path := self.grammar_file:
            given.append(Constraint(gbnf=read_text(path), param=str(path)))
        if self.json_schema is not None:
            given.append(Constraint(self.json_schema, param="--json-schema"))
        if path := self.json_schema_file:
            given.append(Constraint(_read_schema(path), param=str(path)))
        if len(given) > 1:
            raise StartupError(f"{given[0].param} and {given[1].param} cannot be used together")
        return given[0] if given else Constraint()


def _read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise StartupError(f"{path} holds no JSON object")
    return schema
