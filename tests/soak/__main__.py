"""Many clients on one small server, whose pool and caches are too small for them.

The right replies come from a second server that takes one request at a time, with no cache and
no drafts. So batching, preemption, every cache tier, speculation, slot actions and hostile
grammars must all leave no trace. One worker serves the first rounds, so that a leak would show. In
the last, workers are killed under load, and the server sleeps in between.
"""

import argparse
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import httpx
import psutil

from tests.soak import hostile
from tests.soak.catalogue import catalogue
from tests.soak.client import Restarting, send
from tests.soak.slots import SlotUser
from tests.support.random_models import write_dense, write_hybrid, write_sliding
from tests.support.server import Server, is_gone, wait_for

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
UNDER_TEST = ("-np", SLOTS, "--cache-ram", 8, "--cache-disk", 16, "--sleep-idle-seconds", 3)
ENDLESS = {"max_tokens": 1000, "max_output_tokens": 1000}  # still running when its client leaves
# Allowed from the end of the warm-up on, by when the caches are full. Sandboxes come and go.
GROWTH = {"web process": 1.05, "worker": 1.05, "sandboxes": 1.25}
WARM_UP, STEADY, ROUNDS = 6, 14, 20  # the round with which each phase ends
HOSTILE = 97  # one request in so many; each takes a second or two of a core
RESTARTS = "slotwise:engine_restarts_total"
HELD = ("llamacpp:requests_processing", "llamacpp:requests_deferred", "slotwise:kv_active_tokens")
FIGURES = {
    "tokens generated": "llamacpp:tokens_predicted_total",
    "prompt tokens computed": "llamacpp:prompt_tokens_total",
    "reused from the pool": "slotwise:cache_reused_tokens_total{tier=kv}",
    "reused from RAM": "slotwise:cache_reused_tokens_total{tier=ram}",
    "reused from disk": "slotwise:cache_reused_tokens_total{tier=disk}",
    "drafted": "llamacpp:spec_decode_num_draft_tokens_total",
    "accepted": "llamacpp:spec_decode_num_accepted_tokens_total",
    "preemptions": "slotwise:pauses_total",
    "worker restarts": RESTARTS,
}


def options():
    parser = argparse.ArgumentParser("make soak ARGS=", description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--model", choices=MODELS, default="hybrid")
    parser.add_argument("--longest", type=int, default=32, help="reply; 400 preempts many")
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


class Clients:
    def __init__(self, server, cases, rights, args):
        self._cases, self._rights, self._args = cases, rights, args
        self._generating = [index for index, case in enumerate(cases) if case.generates]
        self._deadline = time.monotonic() + 60 * args.minutes
        self._threads, self._connections = ThreadPoolExecutor(args.clients), SimpleQueue()
        for _ in range(args.clients):
            self._connections.put(httpx.Client(base_url=server.url, trust_env=False, verify=False))

    def run(self, numbers, may_restart):
        """Returns the outcome of each attempt."""
        outcomes = self._threads.map(partial(self._request, may_restart), numbers)
        return [outcome for each in outcomes for outcome in each]

    def _request(self, may_restart, number):
        outcomes = [self._attempt(number, may_restart)]
        while outcomes[-1] == "sent again after a 503":
            time.sleep(0.5)
            outcomes.append(self._attempt(number, may_restart))
        return outcomes

    def _attempt(self, number, may_restart):
        if time.monotonic() > self._deadline:
            return "not sent in time"
        rng, hang_up = random.Random(f"{self._args.seed} {number}"), number % 5 == 0
        index = rng.choice(self._generating if hang_up else range(len(self._cases)))
        case, http = self._cases[index], self._connections.get()
        try:
            if number % HOSTILE == 0:
                return hostile.attempt(http, rng)
            attempt(http, case, self._rights[index], rng, hang_up)
        except (AssertionError, Restarting, httpx.TransportError) as error:
            if may_restart and isinstance(error, Restarting):
                return "sent again after a 503"
            print(f"request {number}, case {index}, {case.path}: {error!r:.1500}")
            return "wrong"
        finally:
            self._connections.put(http)
        return "hung up" if hang_up else "right"


@contextmanager
def repeating(action, seconds):
    """Call it again and again in a thread. What it raises is raised when the block ends."""
    done = threading.Event()

    def repeat():
        while not done.wait(seconds):
            action()

    with ThreadPoolExecutor(1) as thread:
        repeated = thread.submit(repeat)
        try:
            yield
        finally:
            done.set()
    repeated.result()


def kill_under_load(server, rng):
    """Once, after a random number of further tokens."""
    metrics, generated = server.metrics(), FIGURES["tokens generated"]
    due = metrics[generated] + rng.randrange(1, 500)
    wait_for(lambda: (now := server.metrics())[generated] > due or is_idle(now))
    worker = server.worker
    orphans = worker.children(recursive=True)
    worker.kill()
    wait_for(lambda: server.metrics()[RESTARTS] > metrics[RESTARTS])
    wait_for(lambda: all(map(is_gone, orphans)))


def is_idle(metrics):
    return not any(metrics[name] for name in HELD)


def sleep_and_wake(server, slots):
    held, worker = slots.contents(), server.worker
    wait_for(lambda: not worker.is_running())
    assert server.http.get("/health").status_code == 200
    assert slots.contents() == held, "a slot changed during sleep"


def resident(server):
    """MiB in the web process, in the worker, and in the sandboxes, which share most pages."""
    web, worker, sandboxes = psutil.Process(server.pid), server.worker, 0
    for each in set(web.children(recursive=True)) - {worker}:
        with suppress(psutil.NoSuchProcess):
            sandboxes += each.memory_full_info().pss
    return [size / 2**20 for size in (web.memory_info().rss, worker.memory_info().rss, sandboxes)]


def leaks(server):
    """What is still held once every client has left."""
    with suppress(AssertionError):  # reported below
        wait_for(lambda: is_idle(server.metrics()), 30)
    metrics = server.metrics()
    yield from (f"{name} is {metrics[name]:.0f}" for name in HELD if metrics[name])
    yield from use_everything(server)  # the counters might lie


def use_everything(server):
    """Every slot, and then every cell of the pool. Yields what was refused."""
    probes = [{"prompt": "a", "id_slot": slot} for slot in range(SLOTS)]
    for probe in [*probes, {"prompt": [ord("a")] * (N_CTX - 2)}]:
        response = server.http.post("/v1/completions", json=probe | {"max_tokens": 1})
        if response.status_code != 200:
            yield f"the idle server answered {response.text}"


def right_replies(model, cases):
    print(f"Asking a quiet server for {len(cases)} right replies.")
    with Server(model, *EXACT, *ALONE) as server:
        rights = [send(server.http, case) for case in cases]
    for case, right in zip(cases, rights, strict=True):
        assert (right.status, bool(right.errors)) == (case.status, case.status != 200), right
    return rights


def run_round(number, server, clients, slots, args):
    """Returns the outcomes."""
    numbers = range((number - 1) * args.requests // ROUNDS, number * args.requests // ROUNDS)
    with repeating(slots.act, 0.1), ThreadPoolExecutor(1) as thread:
        outcomes = thread.submit(clients.run, numbers, may_restart=number > STEADY)
        if number > STEADY:
            kill_under_load(server, random.Random(f"{args.seed} {number}"))
        return outcomes.result()


def soak(model, args):
    cases = catalogue(args.seed, max(args.requests // 250, 4), N_CTX, args.longest)
    rights, saved = right_replies(model, cases), model.with_name("slots")
    outcomes, memory, faults = Counter(), [], []
    with Server(model, *EXACT, *UNDER_TEST, "--slot-save-path", saved, *args.flags) as server:
        # Buffers are not resident until first used, which would look like growth.
        hostile.send_each(server.http)
        assert not list(use_everything(server))
        clients = Clients(server, cases, rights, args)
        slots = SlotUser(server, saved, SLOTS, args.seed)
        print("round  seconds  web MiB  worker MiB  sandboxes MiB")
        start, first_worker = time.monotonic(), server.worker
        for number in range(1, ROUNDS + 1):
            outcomes.update(run_round(number, server, clients, slots, args))
            faults += leaks(server)
            memory.append(resident(server))
            row = (number, time.monotonic() - start, *memory[-1])
            print("{:5}  {:7.0f}  {:7.1f}  {:10.1f}  {:13.1f}".format(*row), flush=True)
            if number == STEADY and server.worker != first_worker:
                faults.append("the first worker did not last")
            if number >= STEADY:
                sleep_and_wake(server, slots)
                slots.check_files()
                outcomes["sleeps"] += 1
        metrics = server.metrics()
        faults += [line for line in server.log.splitlines() if "Traceback" in line][:1]

    figures = {**outcomes, **slots.counts, **{label: metrics[it] for label, it in FIGURES.items()}}
    print(*(f"{value:12,.0f}  {label}" for label, value in figures.items()), sep="\n")
    faults += [f"{outcomes[bad]} {bad}" for bad in ("wrong", "not sent in time") if outcomes[bad]]
    if metrics[RESTARTS] != ROUNDS - STEADY:
        faults.append("a worker died that was not killed")
    for column, (name, growth) in enumerate(GROWTH.items()):
        sizes = [row[column] for row in memory]
        if max(sizes[STEADY - 1], sizes[-1]) > growth * max(sizes[:WARM_UP]):
            faults.append(f"the {name} kept growing")
    return faults


def main():
    args = options()
    with tempfile.TemporaryDirectory() as folder:
        faults = soak(MODELS[args.model](Path(folder) / "soak.gguf", **SIZE), args)
    sys.exit("Failed: " + "; ".join(faults) if faults else print("Passed."))


if __name__ == "__main__":
    main()
