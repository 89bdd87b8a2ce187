"""From request fields to what the engine is asked."""

import math
from types import SimpleNamespace

import pytest
from msgspec import structs

from slotwise.core.events import Usage
from slotwise.core.sampling import Options, Sampling
from slotwise.protocols.body import convert
from slotwise.protocols.exchange import RawRequest, Serving
from slotwise.protocols.knobs import Knobs
from slotwise.protocols.reports import timings

FLAGS = Serving(
    "model", "build", SimpleNamespace(size=10), Sampling(top_k=20, seed=3), Options(max_tokens=50)
)


def ask(**fields):
    return convert(fields, Knobs).generation(RawRequest(()), FLAGS)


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
        ("samplers", "kpt", ("top_k", "top_p", "temperature")),
        ("logit_bias", {"3": -100, "4": False, "5": True}, ((3, -100), (4, -math.inf))),
    ],
)
def test_values_are_read_as_llama_server_reads_them(name, sent, used):
    assert getattr(ask(**{name: sent}).sampling, name) == used


def test_speeds_are_defined_as_llama_server_defines_them():
    report = timings(Usage(110, 10, 11, 0, prompt_seconds=2, completion_seconds=1))
    assert (report["prompt_n"], report["prompt_per_second"]) == (100, 50)
    assert (report["predicted_n"], report["predicted_per_second"]) == (11, 10)
