"""Three models behind one port, with room for two, under clients that switch and hang up.

The right replies come from each model alone, with no cache and no drafts. So no swap, no shared
budget and no killed worker may leave a trace in a reply, in the processes or in memory.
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

import psutil

from tests.support.random_models import write_dense, write_hybrid, write_sliding
from tests.support.server import Server, is_gone, wait_for

MODELS = {"dense": write_dense, "hybrid": write_hybrid, "sliding": write_sliding}
EXACT = ("-c", 4096, "-fa", "off", "-ctk", "f32", "-ctv", "f32")  # so no near tie can tip
CLIENTS = (6, 2, 1, 6, 2, 6)  # in each round: many keep the models busy, and few swap them often
DISK_MIB, GROWTH = 24, 1.1
TEXT = "/v1/completions"


def cases(seed):
    """Prompts that share their openings, as the turns of a few conversations do."""
    rng = random.Random(seed)
    openings = [[rng.randrange(33, 127) for _ in range(1500)] for _ in range(4)]
    prompts = [rng.choice(openings)[: rng.randrange(20, 1500)] for _ in range(16)]
    return [{"prompt": prompt, "max_tokens": 16, "temperature": 0} for prompt in prompts]


def right_replies(model, bodies):
    with Server(model, *EXACT, "--no-cache-prompt", "--spec-type", "none") as server:
        return [server.post(TEXT, **body)["choices"][0]["text"] for body in bodies]


def client(server, bodies, rights, count, rng):
    outcomes, name = Counter(), rng.choice(list(rights))
    for _ in range(count):
        if rng.random() < 0.1:
            name = rng.choice(list(rights))
        index, chance = rng.randrange(len(bodies)), rng.random()
        body = bodies[index] | {"model": name}
        if chance < 0.1:
            with server.send(TEXT, **body):
                time.sleep(rng.random() / 10)
            outcomes["hung up"] += 1
            continue
        if chance < 0.5:
            with server.stream(TEXT, **body) as events:
                chunks = [event for event in events if event != "[DONE]"]
        else:
            chunks = [server.post(TEXT, **body)]
        text = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
        outcomes["right" if text == rights[name][index] else "wrong"] += 1
    return outcomes


def loaded(server):
    statuses = [each["status"]["value"] for each in server.http.get("/models").json()["data"]]
    return None if "loading" in statuses else statuses.count("loaded")


def soak(folder, args):
    bodies, faults, outcomes, sizes = cases(args.seed), [], Counter(), []
    paths = {name: write(folder / f"{name}.gguf") for name, write in MODELS.items()}
    rights = {name: right_replies(path, bodies) for name, path in paths.items()}
    budgets = ("--models-max", 2, "--cache-ram", 16, "--cache-disk", DISK_MIB)
    with Server(None, "--models-dir", folder, *EXACT, *budgets) as server:
        web = psutil.Process(server.pid)
        print("round  loads  web MiB  open files  processes  workers' MiB  disk MiB")
        for number, clients in enumerate(CLIENTS):
            count = args.requests // len(CLIENTS) // clients
            rngs = [random.Random(f"{args.seed} {number} {each}") for each in range(clients)]
            with ThreadPoolExecutor(clients) as pool:
                for each in pool.map(partial(client, server, bodies, rights, count), rngs):
                    outcomes += each
            wait_for(lambda: loaded(server) == len(server.workers()) == 2)
            children = web.children(recursive=True)
            faults += ["a zombie" for child in children if is_gone(child)]
            sizes.append((web.memory_info().rss / 2**20, web.num_fds(), len(children)))
            workers = sum(worker.memory_info().rss for worker in server.workers()) / 2**20
            disk = disk_mib(server.folder / "cache")
            row = (number + 1, server.log.count("loaded in"), *sizes[-1], workers, disk)
            print("{:5}  {:5}  {:7.1f}  {:10}  {:9}  {:12.0f}  {:8.1f}".format(*row), flush=True)
            if disk > DISK_MIB * GROWTH:
                faults.append("the disk cache outgrew its budget")
            if number % 2:
                server.worker.kill()
        outcomes["from disk"] = sum(v for k, v in server.metrics().items() if is_from_disk(k))
        children = web.children(recursive=True)
        if server.stop() or "Traceback" in server.log:
            faults.append(f"it did not run and stop cleanly:\n{server.log[-3000:]}")
        wait_for(lambda: all(map(is_gone, children)))
    print(*(f"{value:12,.0f}  {label}" for label, value in outcomes.items()), sep="\n")
    for column, name in enumerate(["memory", "open files", "processes"]):
        if sizes[-1][column] > GROWTH * max(row[column] for row in sizes[:2]):
            faults.append(f"the web process's {name} kept growing")
    return faults + ([f"{outcomes['wrong']} wrong replies"] if outcomes["wrong"] else [])


def is_from_disk(sample):
    return sample.startswith("slotwise:cache_reused_tokens_total") and "tier=disk" in sample


def disk_mib(folder):
    size = 0
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            size += path.stat().st_size
    return size / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1800)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        faults = soak(Path(folder), args)
    sys.exit("Failed: " + "; ".join(faults) if faults else print("Passed."))


if __name__ == "__main__":
    main()
