"""Prometheus series: llama-server's under their own names, and ours under `slotwise:`.

The engine's numbers are read from its latest snapshot at each scrape, so a scrape neither waits
for a decode nor wakes a sleeping engine. A router adds the label `model` to every series.
"""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import TypeVar, get_args
from weakref import WeakKeyDictionary

from msgspec import structs
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from slotwise.core.events import Finished
from slotwise.core.stats import Tier
from slotwise.web.registry import Registry
from slotwise.web.served_model import ServedModel

M = TypeVar("M", Counter, Histogram)

_WAITS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_GAPS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_SIZES = tuple(2**power for power in range(4, 21))

# A name, its help, and a value or a label with a value for each of its keys.
_Series = tuple[str, str, float | tuple[str, Mapping[str, float]]]


class Metrics:
    def __init__(self, models: Registry) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._labels = ["model"] if models.is_router else []
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(_EngineSeries(models))
        self._requests = self._counter("requests", "HTTP requests.", "route", "outcome")
        self.replies = self._counter("replies", "Replies that ran to their end.", "reason")
        self.reasoning = self._counter("reasoning_tokens", "Generated tokens spent on reasoning.")
        self.queue = self._histogram("queue_seconds", "Time spent waiting for a slot.", _WAITS)
        self.first_token = self._histogram(
            "time_to_first_token_seconds", "Time from a request to its first output.", _WAITS
        )
        self.between_tokens = self._histogram(
            "time_between_tokens_seconds", "Time from one step's output to the next.", _GAPS
        )
        self.prompt = self._histogram(
            "request_prompt_tokens", "Tokens in a prompt, cached or not.", _SIZES
        )
        self.completion = self._histogram("request_completion_tokens", "Tokens in a reply.", _SIZES)
        self.of = cache(lambda model: ReplyMetrics(self, model))

    def count(self, model: str, route: str, outcome: str) -> None:
        self._requests.labels(*([model] if self._labels else []), route, outcome).inc()

    def _counter(self, name: str, help: str, *labels: str) -> Counter:
        return Counter(f"slotwise:{name}", help, [*self._labels, *labels], registry=self.registry)

    def _histogram(self, name: str, help: str, buckets: Sequence[float]) -> Histogram:
        name = f"slotwise:{name}"
        return Histogram(name, help, self._labels, buckets=buckets, registry=self.registry)


class ReplyMetrics:
    """One model's part of the series that replies feed. An only model has no label."""

    def __init__(self, metrics: Metrics, model: str) -> None:
        def own(series: M) -> M:
            return series.labels(model) if model else series

        self._replies, self._labels = metrics.replies, [model] if model else []
        self._reasoning, self.queue = own(metrics.reasoning), own(metrics.queue)
        self.first_token = own(metrics.first_token)
        self.between_tokens = own(metrics.between_tokens)
        self._prompt, self._completion = own(metrics.prompt), own(metrics.completion)

    def finish(self, end: Finished) -> None:
        self._replies.labels(*self._labels, end.reason).inc()
        self._reasoning.inc(end.usage.reasoning_tokens)
        self._prompt.observe(end.usage.prompt_tokens)
        self._completion.observe(end.usage.completion_tokens)


class OneModel(Collector):
    def __init__(self, metrics: Metrics, model: str) -> None:
        self._registry, self._model = metrics.registry, model

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            family.samples = [it for it in family.samples if it.labels.get("model") == self._model]
            yield family


class RecentSpeed:
    """Tokens per second of work since an earlier scrape.

    llama-server starts afresh at each scrape, so two readers spoil each other's numbers. Here the
    window reaches back to the latest scrape that is at least ten seconds old.
    """

    def __init__(self) -> None:
        self._readings = deque([(0.0, 0, 0.0)])  # when, tokens, seconds

    def read(self, tokens: int, seconds: float, now: float) -> float:
        readings = self._readings
        while len(readings) > 1 and readings[1][0] <= now - 10:
            readings.popleft()
        if now - readings[-1][0] >= 1:
            readings.append((now, tokens, seconds))
        return _ratio(tokens - readings[0][1], seconds - readings[0][2])


class _EngineSeries(Collector):
    def __init__(self, models: Registry) -> None:
        self._models = models
        self._speeds = WeakKeyDictionary[ServedModel, tuple[RecentSpeed, RecentSpeed]]()

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for model in (it for it in self._models.models.values() if it.engine.file):
            labels = {"model": model.label} if model.label else {}
            for name, help, value in (*self._llama_server(model), *self._own(model)):
                family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                series = families.setdefault(name, family(name, help))
                if isinstance(value, tuple):
                    for key, each in value[1].items():
                        series.add_sample(name, labels | {value[0]: key}, each)
                else:
                    series.add_sample(name, labels, value)
        return iter(families.values())

    def _llama_server(self, model: ServedModel) -> Iterator[_Series]:
        stats = model.engine.stats
        speeds = self._speeds.setdefault(model, (RecentSpeed(), RecentSpeed()))
        prompt = stats.prompt_tokens_total, stats.prompt_seconds_total
        generated = stats.generated_tokens_total, stats.generated_seconds_total
        reading = speeds[0].read(*prompt, time.monotonic())
        writing = speeds[1].read(*generated, time.monotonic())
        reused = sum(stats.reused_tokens_total.values())
        busy = sum(slot.job is not None for slot in stats.slots)
        batching = _ratio(stats.busy_slots_total, stats.decodes_total)
        accepted = {str(at): count for at, count in enumerate(stats.draft_accepted_total)}
        series: list[_Series] = [
            ("prompt_tokens_total", "Prompt tokens computed.", prompt[0]),
            ("prompt_tokens_cached_total", "Prompt tokens reused.", reused),
            ("prompt_seconds_total", "Time spent on prompts.", prompt[1]),
            ("prompt_tokens_seconds", "Recent prompt tokens per second.", reading),
            ("tokens_predicted_total", "Tokens generated.", generated[0]),
            ("tokens_predicted_seconds_total", "Time spent generating.", generated[1]),
            ("predicted_tokens_seconds", "Recent generated tokens per second.", writing),
            ("requests_processing", "Replies that hold a slot.", busy),
            ("requests_deferred", "Replies that wait.", max(model.pending - busy, 0)),
            ("n_tokens_max", "The longest sequence so far.", stats.longest_sequence),
            ("n_decode_total", "Calls of llama_decode.", stats.decodes_total),
            ("n_busy_slots_per_decode", "Mean slots in one such call.", batching),
            ("spec_decode_num_drafts_total", "Drafts checked.", stats.drafts_total),
            ("spec_decode_num_draft_tokens_total", "Tokens drafted.", stats.draft_tokens_total),
            ("spec_decode_num_accepted_tokens_total", "Tokens accepted.", sum(accepted.values())),
            (
                "spec_decode_num_accepted_tokens_per_pos_total",
                "Tokens accepted, by their place in the draft.",
                ("position", accepted),
            ),
        ]
        return ((f"llamacpp:{name}", help, value) for name, help, value in series)

    def _own(self, model: ServedModel) -> Iterator[_Series]:
        stats, served = model.engine.stats, model.engine.served
        is_loaded = model.engine.state in ("ready", "restarting")
        state = model.engine.state if is_loaded else "sleeping"
        if model.label and not is_loaded:  # so that a sum over models is what the server has
            served = structs.replace(served, slots=0, pool_tokens=0, cache_ram_bytes=0)
        states = {name: int(name == state) for name in ("ready", "sleeping", "restarting")}
        used, active = stats.pool_used_tokens, stats.pool_active_tokens
        reused = {tier: stats.reused_tokens_total.get(tier, 0) for tier in get_args(Tier)}
        held = {"ram": stats.cache_ram_bytes, "disk": stats.cache_disk_bytes}
        ram = served.cache_ram_bytes // model.engine.ram_shares
        budgets = {"ram": ram, "disk": served.cache_disk_bytes}
        series: list[_Series] = [
            ("engine_state", "1 for the state that the engine is in.", ("state", states)),
            ("engine_restarts_total", "Times the worker was replaced.", stats.restarts_total),
            ("slots", "Replies that can run at once.", served.slots),
            ("kv_pool_tokens", "The size of the KV cache.", served.pool_tokens),
            ("kv_used_tokens", "KV cache held by running replies and cached prompts.", used),
            ("kv_active_tokens", "KV cache held by running replies.", active),
            ("kv_usage_ratio", "Their share of it.", _ratio(active, served.pool_tokens)),
            ("pauses_total", "Preemptions, for lack of KV cache.", stats.preemptions_total),
            ("cache_reused_tokens_total", "Prompt tokens reused, by source.", ("tier", reused)),
            ("images_encoded_total", "Images that the projector read.", stats.images_encoded_total),
            ("image_seconds_total", "Time that it spent on them.", stats.image_seconds_total),
            ("cache_bytes", "The size of the prompt cache.", ("tier", held)),
            ("cache_budget_bytes", "The size it may grow to.", ("tier", budgets)),
        ]
        return ((f"slotwise:{name}", help, value) for name, help, value in series)


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
