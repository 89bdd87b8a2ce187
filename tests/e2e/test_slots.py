"""A slot is a promise: sleep, a crash or a small budget changes nothing about it."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.random_models import write_hybrid
from tests.support.server import Server, wait_for

CHAT = "/v1/chat/completions"
STATE = 57 * 2**20


def talk(server, turns, slot=0):
    """Each reply is sent back reworded. Returns how much of the last prompt was cached."""
    messages = [{"role": "system", "content": "Be brief. " * 10}]
    for turn in range(turns):
        messages.append({"role": "user", "content": f"Question {turn}. " * 8})
        reply = server.post(CHAT, messages=messages, max_tokens=24, temperature=0, id_slot=slot)
        messages.append({"role": "assistant", "content": f"Answer {turn}."})
    return reply["timings"]["cache_n"]


def save(server, name="a", slot=0):
    return server.post(f"/slots/{slot}?action=save", filename=name)["n_saved"]


def fall_asleep(server):
    worker = server.worker
    wait_for(lambda: not worker.is_running())


def crash(server):
    server.worker.kill()


@pytest.mark.parametrize("lose_worker", [fall_asleep, crash])
def test_a_slot_outlives_its_worker(hybrid_model, tmp_path, lose_worker):
    sleep = ("--sleep-idle-seconds", 1) if lose_worker is fall_asleep else ()
    with Server(hybrid_model, "-c", 2048, "--slot-save-path", tmp_path, *sleep) as server:
        talk(server, 3)
        n_saved, slots = save(server), server.http.get("/slots").json()
        lose_worker(server)
        assert server.http.get("/slots").json() == slots
        assert save(server) == n_saved
        lose_worker(server)
        assert server.post("/slots/0?action=erase")["n_erased"] == n_saved
        assert not list((server.folder / "cache").iterdir())
        lose_worker(server)
        assert server.http.post("/slots/0?action=save", json={"filename": "a"}).status_code == 400
        assert talk(server, 1, slot=1) == 0
        assert server.post("/slots/0?action=restore", filename="a")["n_restored"] == n_saved


def test_erasing_takes_the_earlier_turns_too(hybrid_model):
    with Server(hybrid_model, "-c", 2048, "--cache-ram", 0) as server:
        assert talk(server, 3) > 0
        server.post("/slots/0?action=erase")
        assert not list((server.folder / "cache").iterdir())
        assert talk(server, 1) == 0


def test_a_queue_for_one_slot_holds_up_nobody_else(hybrid):
    endless = {"prompt": "to be", "ignore_eos": True, "id_slot": 0}
    with contextlib.ExitStack() as stack:
        for _ in range(81):
            stack.enter_context(hybrid.send("/v1/completions", **endless))
        wait_for(lambda: hybrid.metrics()["llamacpp:requests_deferred"] == 80)
        hybrid.post("/v1/completions", prompt="or not", max_tokens=1)
        assert hybrid.metrics()["llamacpp:requests_deferred"] == 80
    wait_for(lambda: not hybrid.busy_slots())


@pytest.fixture(scope="module")
def large_states(tmp_path_factory):
    """A server whose slot 0 has ten checkpoints of a real model's size, most of them on disk."""
    folder = tmp_path_factory.mktemp("large-states")
    sizes = {"layers": 2, "attn_every": 2, "embd": 32, "ff": 32, "k_heads": 1, "v_heads": 57}
    model = write_hybrid(folder / "model.gguf", **sizes, state=512, mtp=False)
    flags = ("-c", 512, "-np", 1, "--cache-ram", 200, "--cache-disk", 2000, "--spec-type", "none")
    with Server(model, *flags, "--slot-save-path", folder / "slots") as server:
        server.saved_slots = folder / "slots"
        for length in range(8, 0, -1):  # a checkpoint stays wherever two prompts diverged
            server.post("/completion", prompt=[70] * 20 * length + [71] * 4, n_predict=1)
        server.post("/completion", prompt=[70] * 180, n_predict=1)
        yield server


def is_at_rest(process):
    for _ in range(10):  # work passes from thread to thread
        threads = (psutil.Process(thread.id) for thread in process.threads())
        if any(thread.status() != psutil.STATUS_SLEEPING for thread in threads):
            return False
        time.sleep(0.01)
    return True


def peak_growth(process, action):
    """Of resident memory, in bytes."""
    wait_for(lambda: is_at_rest(process))  # on a busy machine, spare buffers get their pages late
    before, done = process.memory_info().rss, threading.Event()

    def watch():
        peak = before
        while not done.wait(0.002):
            peak = max(peak, process.memory_info().rss)
        return peak

    with ThreadPoolExecutor() as pool:
        peak = pool.submit(watch)
        try:
            action()
        finally:
            done.set()
    return peak.result() - before


def test_large_checkpoints_are_saved_and_restored_one_at_a_time(large_states):
    server = large_states
    growth = peak_growth(server.worker, lambda: save(server))
    assert (server.saved_slots / "a").stat().st_size > 7 * STATE
    assert growth < 1.5 * STATE
    growth = peak_growth(
        server.worker, lambda: server.post("/slots/0?action=restore", filename="a")
    )
    assert growth < 1.5 * STATE


def test_a_save_that_is_killed_leaves_nothing_behind(large_states):
    server, folder = large_states, large_states.saved_slots
    with server.send("/slots/0?action=save", filename="killed"):
        wait_for(lambda: list(folder.glob("*.part")))
        server.worker.kill()
        wait_for(lambda: server.metrics()["slotwise:engine_restarts_total"])
        wait_for(lambda: server.http.get("/health").status_code == 200)
    save(server, "later")
    assert not list(folder.glob("*.part"))
