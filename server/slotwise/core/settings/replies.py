"""What a request gets when it does not say otherwise."""

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from slotwise.core.errors import StartupError
from slotwise.core.files import read_text
from slotwise.core.messages import Constraint, ReasoningFormat
from slotwise.core.sampling import Sampling, sampler_order
from slotwise.core.settings.flag import (
    Count,
    FilePath,
    Int,
    JsonObject,
    Limit,
    Section,
    Share,
    Switch,
    flag,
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


def _usable(bias: float) -> float:
    if not bias < 1e38:  # logits have 32 bits; NaN fails this too
        raise ValueError("a bias must be a number below 1e38, or -inf")
    return bias


def _breakers(texts: tuple[str, ...]) -> tuple[str, ...]:
    return () if "none" in texts else texts


Offset = Annotated[float, Field(allow_inf_nan=True), AfterValidator(_usable)]
Bias = Annotated[tuple[Count, Offset], BeforeValidator(_bias)]
Seed = Annotated[
    Annotated[int, Field(ge=-1, lt=2**32)] | None,
    AfterValidator(lambda seed: None if seed in (-1, 2**32 - 1) else seed),
]


class Samplers(Section):
    """Sampling"""

    n_predict: Annotated[Int | None, unset_below(0)] = flag(
        None, "The most tokens in a reply.", "-n --predict"
    )
    seed: Seed = flag(None, "The random seed; by default, new for each request.", "-s")
    temperature: float | None = flag(None, "0 is greedy.", "--temp")
    top_k: Int | None = flag(None, "Keep the N likeliest tokens; 0 is off.")
    top_p: Share | None = flag(None, "Keep this much probability; 1 is off.")
    min_p: Share | None = flag(None, "Drop tokens below this share of the likeliest; 0 is off.")
    typical_p: Share | None = flag(None, "Typical sampling; 1 is off.", "--typical")
    top_n_sigma: float | None = flag(
        None, "Keep logits within N deviations of the top; -1 is off.", "--top-nsigma"
    )
    xtc_probability: Share | None = flag(None, "How often XTC drops top choices.")
    xtc_threshold: Share | None = flag(None, "What XTC counts as a top choice.")
    repeat_last_n: Limit | None = flag(None, "Tokens that penalties see; -1 is all.")
    repeat_penalty: Annotated[float, Field(gt=0)] | None = flag(
        None, "Divides a repeated token's logit; 1 is off."
    )
    presence_penalty: float | None = flag(None, "Subtracted from a token once seen.")
    frequency_penalty: float | None = flag(None, "Subtracted for each time seen.")
    dry_multiplier: float | None = flag(None, "The strength of DRY; 0 is off.")
    dry_base: Annotated[float, Field(ge=1)] | None = flag(
        None, "How fast DRY grows with a repeat's length."
    )
    dry_allowed_length: Count | None = flag(None, "The longest repeat DRY allows.")
    dry_penalty_last_n: Limit | None = flag(None, "Tokens that DRY sees; -1 is all.")
    dry_sequence_breakers: Annotated[tuple[str, ...], AfterValidator(_breakers)] | None = flag(
        None, "Text that ends a repeat, or none.", "--dry-sequence-breaker", repeat=True
    )
    dynatemp_range: float | None = flag(None, "How far entropy moves the temperature.")
    dynatemp_exponent: float | None = flag(None, "The curve of that movement.", "--dynatemp-exp")
    mirostat: Annotated[int, Field(ge=0, le=2)] | None = flag(
        None, "The Mirostat version; 0 is off."
    )
    mirostat_eta: float | None = flag(None, "Mirostat's learning rate.", "--mirostat-lr")
    mirostat_tau: float | None = flag(None, "Mirostat's entropy.", "--mirostat-ent")
    adaptive_target: Annotated[float, Field(le=1)] | None = flag(
        None, "The probability that adaptive_p, if in --samplers, aims at; -1 is off."
    )
    adaptive_decay: Annotated[float, Field(ge=0, le=0.99)] | None = flag(
        None, "How much of its past choices adaptive_p remembers."
    )
    samplers: Annotated[tuple[str, ...], split(";"), AfterValidator(_samplers)] | None = flag(
        None,
        "The samplers in order: names between semicolons, or llama-server's letters.",
        "--sampler-seq --sampling-seq",
    )
    logit_bias: tuple[Bias, ...] = flag(
        (), "TOKEN+BIAS or TOKEN-BIAS, by token id.", "-l", repeat=True
    )
    ignore_eos: bool = flag(False, "Never choose an end token.")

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

    chat_template: str | None = flag(None, "A built-in template's name, or Jinja text.")
    chat_template_file: FilePath | None = flag(None, "A file with a Jinja template.")
    chat_template_kwargs: JsonObject = flag({}, "Variables for the template, as a JSON object.")
    chat_format: str | None = flag(
        None, "The model's output format; by default, found from the template."
    )
    prefill_assistant: bool = flag(True, "Continue a last assistant message.")
    reasoning: Switch = flag("auto", "Whether the model thinks first.", "-rea")
    reasoning_format: Annotated[ReasoningFormat, meaning(auto="deepseek")] = flag(
        "deepseek",
        "Reasoning goes in content, in reasoning_content, or in both.",
        env="LLAMA_ARG_THINK",
    )
    reasoning_effort: Annotated[str | None, meaning(default=None)] = flag(
        None, "How hard to think: none, low, medium, high."
    )
    reasoning_budget: Limit = flag(
        -1, "The most tokens of reasoning; -1 is unlimited.", env="LLAMA_ARG_THINK_BUDGET"
    )
    reasoning_budget_message: str = flag(
        "", "Text that ends the reasoning at its budget.", env="LLAMA_ARG_THINK_BUDGET_MESSAGE"
    )
    reasoning_preserve: bool | None = flag(
        None, "Keep earlier turns' reasoning, in templates that offer the choice."
    )
    reverse_prompt: tuple[str, ...] = flag(
        (), "A stop string for requests that give none.", "-r", repeat=True
    )
    grammar: str | None = flag(None, "A GBNF grammar for requests that give no format.")
    grammar_file: FilePath | None = flag(None, "A file with that grammar.")
    json_schema: JsonObject | None = flag(None, "A JSON schema, likewise.", "-j")
    json_schema_file: FilePath | None = flag(None, "A file with that schema.", "-jf")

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
