"""Many clients on one small server, whose pool and caches are too small for them.

The right replies come from a second server that takes one request at a time, with no cache and
no drafts. So batching, pausing, every cache tier and speculation must all leave no trace.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import httpx
import psutil

from tests.soak.catalogue import catalogue
from tests.soak.client import send
from tests.support.random_models import write_dense, write_hybrid, write_sliding
from tests.support.server import Server, wait_for

N_CTX, SLOTS = 1536, 8
SIZE = {"layers": 2, "embd": 64, "ff": 64, "heads": 1, "kv_heads": 1, "head_dim": 32}
MODELS = {
    "hybrid": partial(write_hybrid, attn_every=2),
    "dense": write_dense,
    "sliding": write_sliding,
}
# With an F16 cache, the shape of a batch now and then tips a near tie between two tokens.
EXACT = ("-c", N_CTX, "-ctk", "f32", "-ctv", "f32", "-fa", "off")
ALONE = ("-np", 1, "--no-cache-prompt", "--spec-type", "none")
CROWDED = ("-np", SLOTS, "--cache-ram", 8, "--cache-disk", 16)
ENDLESS = {"max_tokens": 1000, "max_output_tokens": 1000}  # still running when its client leaves
GROWTH = 1.05  # allowed from the end of the warm-up on, by when the caches are full
WARM_UP = 0.3
FIGURES = {
    "tokens generated": "llamacpp:tokens_predicted_total",
    "prompt tokens computed": "llamacpp:prompt_tokens_total",
    "reused from the pool": "slotwise:cache_reused_tokens_total{tier=kv}",
    "reused from RAM": "slotwise:cache_reused_tokens_total{tier=ram}",
    "reused from disk": "slotwise:cache_reused_tokens_total{tier=disk}",
    "drafted": "llamacpp:spec_decode_num_draft_tokens_total",
    "accepted": "llamacpp:spec_decode_num_accepted_tokens_total",
    "pauses": "slotwise:pauses_total",
}


def options():
    parser = argparse.ArgumentParser("make soak ARGS=", description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--model", choices=MODELS, default="hybrid")
    parser.add_argument("--longest", type=int, default=32, help="reply; 400 makes many pause")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=60, help="give up after this long")
    parser.add_argument("flags", nargs="*", help="for the server, after --")
    return parser.parse_args()


def attempt(http, case, right, rng, hang_up):
    """Raises AssertionError unless what arrives is `right`, or the beginning of it."""
    # A salt changes no reply, but is a stranger to the cache: new entries never stop coming.
    extra = {"cache_salt": rng.choice(["", "", "a", "b", str(rng.random())])}
    if not hang_up:
        reply = send(http, case, extra)
        assert reply == right, f"got {reply}, not {right}"
    elif case.body["stream"] and rng.random() < 0.7:
        cut = rng.randint(1, 4)
        reply = send(http, case, extra | ENDLESS, characters=cut)
        got = (reply.status, reply.errors, reply.text.startswith(right.text[:cut]))
        assert got == (200, [], True), f"got {reply}, not the start of {right}"
    else:
        # At any point: while it is prepared, queued, read or written.
        try:
            reply = send(http, case, extra | ENDLESS, seconds=10 ** rng.uniform(-3, 0.5))
            assert (reply.status, reply.errors) == (200, []), f"got {reply}"
        except httpx.ReadTimeout:
            pass


def load(server, cases, rights, args):
    """Yields each request's outcome, in order."""
    deadline = time.monotonic() + 60 * args.minutes
    generating = [index for index, case in enumerate(cases) if case.generates]
    connections = SimpleQueue()
    for _ in range(args.clients):
        connections.put(httpx.Client(base_url=server.url, trust_env=False, verify=False))

    def one(number):
        if time.monotonic() > deadline:
            return "not sent in time"
        rng, hang_up = random.Random(f"{args.seed} {number}"), number % 5 == 0
        index = rng.choice(generating if hang_up else range(len(cases)))
        http = connections.get()
        try:
            attempt(http, cases[index], rights[index], rng, hang_up)
        except (AssertionError, httpx.TransportError) as error:
            print(f"request {number}, case {index}, {cases[index].path}: {error!r:.1500}")
            return "wrong"
        finally:
            connections.put(http)
        return "hung up" if hang_up else "right"

    with ThreadPoolExecutor(args.clients) as clients:
        yield from clients.map(one, range(args.requests))


def resident(server):
    """MiB in the web process and in the worker."""
    return [each.memory_info().rss / 2**20 for each in (psutil.Process(server.pid), server.worker)]


def leaks(server):
    """What is still held, or has gone wrong, once every client has left."""
    held = (
        "llamacpp:requests_processing",
        "llamacpp:requests_deferred",
        "slotwise:kv_active_tokens",
    )
    with suppress(AssertionError):  # reported below
        wait_for(lambda: not any(map(server.metrics().get, held)), 30)
    metrics = server.metrics()
    zero = (*held, "slotwise:engine_restarts_total", *(n for n in metrics if "outcome=error" in n))
    yield from (f"{name} is {metrics[name]:.0f}" for name in zero if metrics[name])
    yield from use_everything(server)  # the counters might lie


def use_everything(server):
    """Every slot, and then every cell of the pool. Yields what was refused."""
    probes = [{"prompt": "a", "id_slot": slot} for slot in range(SLOTS)]
    for probe in [*probes, {"prompt": [ord("a")] * (N_CTX - 2)}]:
        response = server.http.post("/v1/completions", json=probe | {"max_tokens": 1})
        if response.status_code != 200:
            yield f"the idle server answered {response.text}"


def soak(model, args):
    cases = catalogue(args.seed, max(args.requests // 250, 4), N_CTX, args.longest)
    print(f"Asking a quiet server for {len(cases)} right replies.")
    with Server(model, *EXACT, *ALONE) as server:
        rights = [send(server.http, case) for case in cases]
    for case, right in zip(cases, rights, strict=True):
        assert (right.status, bool(right.errors)) == (case.status, case.status != 200), right

    outcomes, memory = Counter(), []
    with Server(model, *EXACT, *CROWDED, *args.flags) as server:
        # Buffers are not resident until first used, which would look like growth.
        assert not list(use_everything(server))
        print("requests  seconds  web MiB  worker MiB")
        start = time.monotonic()
        for done, outcome in enumerate(load(server, cases, rights, args), 1):
            outcomes[outcome] += 1
            if done % max(args.requests // 10, 1) == 0:
                memory.append(resident(server))
                row = (done, time.monotonic() - start, *memory[-1])
                print("{:8}  {:7.0f}  {:7.1f}  {:10.1f}".format(*row), flush=True)
        metrics = server.metrics()
        faults = list(leaks(server))
        faults += [line for line in server.log.splitlines() if "Traceback" in line][:1]

    figures = {**outcomes, **{label: metrics[name] for label, name in FIGURES.items()}}
    print(*(f"{value:12,.0f}  {label}" for label, value in figures.items()), sep="\n")
    faults += [f"{outcomes[bad]} {bad}" for bad in outcomes.keys() - {"right", "hung up"}]
    warm = memory[: max(round(WARM_UP * len(memory)), 1)]
    for column, name in enumerate(("web process", "worker")):
        if memory[-1][column] > GROWTH * max(row[column] for row in warm):
            faults.append(f"the {name} kept growing")
    return faults


def main():
    args = options()
    with tempfile.TemporaryDirectory() as folder:
        faults = soak(MODELS[args.model](Path(folder) / "soak.gguf", **SIZE), args)
    sys.exit("Failed: " + "; ".join(faults) if faults else print("Passed."))


if __name__ == "__main__":
    main()
