"""From request fields to what the engine is asked."""

import json
import math
from types import SimpleNamespace

import pytest
from msgspec import structs

from slotwise.core.errors import RequestError
from slotwise.core.events import Usage
from slotwise.core.messages import Thinking
from slotwise.core.sampling import Options, Sampling
from slotwise.protocols.body import decode
from slotwise.protocols.fields import GenerationFields, ThinkingOptions, read_thinking
from slotwise.protocols.reports import timings
from slotwise.protocols.writer import RawRequest, ServingConfig

FLAGS = ServingConfig(
    "model",
    "build",
    SimpleNamespace(size=10_000),
    Sampling(top_k=20, seed=3),
    Options(max_tokens=50),
)


def ask(**fields):
    return decode(json.dumps(fields).encode(), GenerationFields).generation(
        RawRequest((("Hi",),)), FLAGS
    )


def test_a_request_is_laid_over_the_flags():
    generation = ask(temperature=0.1, top_k=None)
    assert generation.sampling == structs.replace(FLAGS.sampling, temperature=0.1)
    assert generation.options == FLAGS.options


@pytest.mark.parametrize(
    ("name", "sent", "used"),
    [
        ("seed", -1, None),
        ("seed", 2**32 + 5, 5),
        ("top_k", 40.0, 40),
        ("top_k", -1, -1),
        ("top_p", 1.5, 1),
        ("dry_base", 0, 1.75),
        ("samplers", ["Top-K", "infill", "nucleus"], ("top_k", "top_p")),
        ("samplers", ["tfs_z", "typical", "temp", "temp"], ("typ_p", "temperature", "temperature")),
        ("samplers", "kkkddd", ("top_k",) * 3 + ("dry",) * 3),
        ("logit_bias", [[3, 1], [3, 2]], ((3, 1), (3, 2))),
        ("samplers", "kpt", ("top_k", "top_p", "temperature")),
        ("logit_bias", {"3": -100, "4": False, "5": True}, ((3, -100), (4, -math.inf))),
    ],
)
def test_values_are_read_as_llama_server_reads_them(name, sent, used):
    assert getattr(ask(**{name: sent}).sampling, name) == used


def test_other_servers_names_work_where_ours_are_not_given(notices):
    generation = ask(repetition_penalty=1.5, random_seed=1, seed=2, guided_json={}, top_a=0)
    assert (generation.sampling.repeat_penalty, generation.sampling.seed) == (1.5, 2)
    assert generation.request.constraint.schema is None
    assert "'top_a' has no effect" in notices.text and "repetition" not in notices.text


@pytest.mark.parametrize(
    ("field", "meant"),
    [
        ("off", Thinking(False)),
        ("auto", Thinking()),
        ("low", Thinking(effort="low")),
        (ThinkingOptions("disabled", effort="high"), Thinking(False)),
    ],
)
def test_a_thinking_field_is_a_switch_or_an_effort(field, meant):
    assert read_thinking(field) == meant


@pytest.mark.parametrize(
    "fields",
    [
        {"lora": [], "guided_regex": None, "guided_choice": [], "structured_outputs": {}},
        {"repetition_penalty": 0, "num_predict": -2, "mirostat_mode": False, "guided_json": []},
    ],
)
def test_a_foreign_field_that_asks_for_nothing_changes_nothing(fields):
    assert ask(**fields) == ask()


@pytest.mark.parametrize("fields", [{"samplers": "k" * 21}, {"samplers": "ddd"}])
def test_only_samplers_that_are_switched_on_count_towards_the_limit(fields):
    assert ask(**fields, top_k=0).sampling.stages == []
    with pytest.raises(RequestError, match="samplers: 20 may be in use"):
        ask(**fields, dry_multiplier=1)


def test_biases_are_counted_for_every_reply():
    biases = [[token, 1] for token in range(10_000)]
    assert ask(logit_bias=biases, n=100).n == 100
    with pytest.raises(RequestError, match="logit_bias: over"):
        ask(logit_bias=biases, n=101)


def test_speeds_are_defined_as_llama_server_defines_them():
    report = timings(Usage(110, 10, 11, 0, prompt_seconds=2, completion_seconds=1))
    assert (report["prompt_n"], report["prompt_per_second"]) == (100, 50)
    assert (report["predicted_n"], report["predicted_per_second"]) == (11, 10)
