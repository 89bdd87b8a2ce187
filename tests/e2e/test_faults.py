"""What clients see when the worker, a neighbour or the process itself comes to harm."""

import contextlib
import resource
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import gguf
import httpx
import psutil
import pytest

from slotwise.protocols import limits
from tests.support.random_models import write_dense
from tests.support.server import Server, is_gone, wait_for

TEXT = "/v1/completions"
SHORT = {"prompt": "the user", "max_tokens": 12, "temperature": 0}
ENDLESS = {"prompt": "to be", "ignore_eos": True, "temperature": 0}
POISON = 1  # a token that the model never writes


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A prompt with POISON in it gives NaN logits."""
    path = write_dense(tmp_path_factory.mktemp("faults") / "poisoned.gguf")
    (table,) = (t for t in gguf.GGUFReader(path, "r+").tensors if t.name == "token_embd.weight")
    table.data[POISON] = float("nan")
    return path


@pytest.fixture(scope="module")
def fragile(model):
    """Without keep-alives, a stream's first event shows that a worker is running it."""
    flags = ("-np", 2, "-c", 32768, "--hang-seconds", 3, "--sse-ping-interval", -1)
    with Server(model, *flags) as server:
        server.usual = text(server)
        yield server


def text(server, **fields):
    return server.post(TEXT, **SHORT | fields)["choices"][0]["text"]


def health(server):
    try:
        return server.http.get("/health").status_code
    except httpx.TransportError:
        return None


def test_a_killed_worker_fails_what_runs_and_its_successor_serves_the_queue(fragile):
    before = fragile.metrics()
    with ThreadPoolExecutor() as pool, fragile.stream(TEXT, **ENDLESS) as events:
        next(events)
        whole = pool.submit(fragile.http.post, TEXT, json=ENDLESS)
        wait_for(lambda: len(fragile.busy_slots()) == 2)
        queued = pool.submit(text, fragile)
        wait_for(lambda: fragile.metrics()["llamacpp:requests_deferred"] == 1)
        fragile.worker.kill()
        *_, last = events
        assert health(fragile) == 503
        assert last["error"]["type"] == "unavailable_error"
        assert whole.result().status_code == 503 and whole.result().headers["retry-after"]
        assert queued.result() == fragile.usual
    after, generated = fragile.metrics(), "llamacpp:tokens_predicted_total"
    assert health(fragile) == 200 and after[generated] > before[generated]
    assert after["slotwise:engine_restarts_total"] == before["slotwise:engine_restarts_total"] + 1
    assert after[f"slotwise:requests_total{{outcome=error,route={TEXT}}}"] >= 2


def test_a_hung_worker_is_replaced(fragile):
    worker = fragile.worker
    with fragile.stream(TEXT, **ENDLESS) as events:
        next(events)
        worker.suspend()
        *_, last = events
    assert last["error"]["code"] == 503
    assert text(fragile) == fragile.usual and is_gone(worker)


@pytest.mark.parametrize(
    ("doomed", "status", "cause"),
    [
        ({"prompt": [70, POISON, 71]}, 500, "not finite"),
        ({"grammar": 'root ::= "a" [b-a]'}, 400, "dead end"),
    ],
    ids=["nan", "dead end"],
)
def test_one_requests_failure_spares_its_neighbour(fragile, doomed, status, cause):
    worker, long = fragile.worker, SHORT | {"max_tokens": 600, "cache_prompt": False}
    with fragile.stream(TEXT, **long) as events:
        first = next(events)
        failed = fragile.http.post(TEXT, json=SHORT | doomed)
        *rest, done = events
    assert (failed.status_code, done) == (status, "[DONE]") and cause in failed.text
    assert "".join(chunk["choices"][0]["text"] for chunk in (first, *rest)) == text(fragile, **long)
    assert fragile.worker == worker


def test_a_grammar_that_fails_leaves_no_memory_behind(hybrid):
    def resident_after(number):
        schema = {"type": "string", "pattern": f"^[xy](a{{1000}}){{40}}{number}$"}
        assert "dictates" in hybrid.http.post(TEXT, json=SHORT | {"json_schema": schema}).text
        return hybrid.worker.memory_info().rss

    first, *_, last = map(resident_after, range(5))
    assert last - first < 25e6  # each takes 15 MB while it runs


def test_a_client_that_stops_reading_slows_nobody_and_is_dropped(hybrid):
    memory = psutil.Process(hybrid.pid).memory_info
    before = memory().rss
    with hybrid.send(TEXT, **ENDLESS, stream=True, logprobs=100):
        wait_for(hybrid.busy_slots)
        assert text(hybrid)
        wait_for(lambda: not hybrid.busy_slots())
        assert memory().rss - before < 100e6
    wait_for(lambda: f"POST {TEXT} 200 refused" in hybrid.log)


def test_clients_that_neither_send_nor_read_are_dropped(model):
    halves = [b"", b"GET / HTTP/1.1\r\nx", b"POST /tokenize HTTP/1.1\r\ncontent-length: 9\r\n\r\n{"]
    with Server(model, "-c", 8192, "--timeout", 1) as server, contextlib.ExitStack() as stack:
        stack.enter_context(server.send(TEXT, **ENDLESS, stream=True, logprobs=100))
        # On a slow machine the client is dropped before it comes to that.
        generated = "llamacpp:tokens_predicted_total"
        wait_for(lambda: server.metrics()[generated] > 100 or "200 cancelled" in server.log)
        server.worker.suspend()  # the client's buffer is full, and the reply cannot end by itself
        socks = [stack.enter_context(server.connect()) for _ in halves]
        for sock, half in zip(socks, halves, strict=True):
            sock.sendall(half)
        assert [sock.recv(12) for sock in socks] == [b"", b"", b"HTTP/1.1 408"]
        wait_for(lambda: f"POST {TEXT} 200 cancelled" in server.log, 20)


def test_a_crash_loop_ends_the_process_with_the_cause(tmp_path):
    path = write_dense(tmp_path / "vanishing.gguf")
    with Server(path, "-c", 512) as server:
        path.unlink()
        server.worker.kill()
        assert server.exit_code(120) == 1
        last_line = server.log.splitlines()[-1]
        assert last_line.startswith("slotwise: ") and "vanishing.gguf" in last_line
        assert "Traceback" not in server.log


def test_an_idle_server_sleeps_until_a_request_comes_and_leaves_no_orphan(model):
    with Server(model, "-c", 32768, "--sleep-idle-seconds", 1) as server:
        usual, worker = text(server), server.worker

        def scrape():
            assert health(server) == 200 and server.http.get("/slots").status_code == 200
            return server.metrics()["slotwise:engine_state{state=sleeping}"]

        wait_for(lambda: scrape() and is_gone(worker))
        assert scrape() and server.http.get("/props").json()["is_sleeping"]
        assert text(server) == usual
        with server.stream(TEXT, **ENDLESS) as events:
            next(events)
            children = psutil.Process(server.pid).children(recursive=True)
            server.process.kill()
            assert children and wait_for(lambda: all(map(is_gone, children)))


def fall_asleep(server):
    wait_for(lambda: not server.workers())


def test_a_failed_wake_is_a_503_until_the_next_succeeds(tmp_path):
    path = write_dense(tmp_path / "model.gguf")
    with Server(path, "-c", 512, "--sleep-idle-seconds", 1, "--hang-seconds", 2) as server:
        usual = text(server)
        fall_asleep(server)
        with ThreadPoolExecutor() as pool:
            hung = pool.submit(server.http.post, TEXT, json=SHORT | {"stream": True})
            server.worker.suspend()
        assert hung.result().status_code == 503 and "hung" in hung.result().text
        assert health(server) == 503
        path.rename(away := tmp_path / "away")
        for _ in range(6):
            missing = server.http.post(TEXT, json=SHORT)
            assert (missing.status_code, health(server)) == (503, 503)
            assert "model.gguf" in missing.text
        away.rename(path)
        assert (text(server), health(server)) == (usual, 200)


def test_a_file_that_is_replaced_during_sleep_is_loaded_whole(tmp_path):
    path = write_dense(tmp_path / "model.gguf")
    with Server(path, "-c", 512, "--sleep-idle-seconds", 1) as server:
        text(server, id_slot=0)
        fall_asleep(server)
        write_dense(tmp_path / "new", vocab=600, template="new {{ messages[0].content }}").rename(
            path
        )
        messages = [{"role": "user", "content": "one"}]
        assert server.post("/apply-template", messages=messages)["prompt"] == "new one"
        assert server.http.get("/v1/models").json()["data"][0]["meta"]["n_vocab"] == 600
        assert server.post("/slots/0?action=erase")["n_erased"] == 0
        assert text(server, prompt=[599])


def test_requests_that_kill_workers_do_not_end_the_server(fragile):
    for _ in range(5):
        with fragile.stream(TEXT, **ENDLESS) as events:
            next(events)
            fragile.worker.kill()
            assert list(events)[-1]["error"]["code"] == 503
    assert text(fragile) == fragile.usual


def with_open_files(soft, hard):
    """A launcher that sets these limits. The test itself needs more."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4096), most))
    return ["sh", "-c", f'ulimit -Sn {soft} && ulimit -Hn {hard} && exec "$@"', "sh"]


def test_a_full_queue_is_served_under_the_usual_limit_on_open_files(model):
    server = Server(model, "-c", 512, launcher=with_open_files(1024, 4096))
    with server, contextlib.ExitStack() as stack:
        worker, refused = server.worker, f"slotwise:requests_total{{outcome=refused,route={TEXT}}}"
        worker.suspend()
        socks = [
            stack.enter_context(server.send(TEXT, prompt="a", max_tokens=1))
            for _ in range(limits.QUEUE + 36)
        ]
        wait_for(lambda: server.metrics().get(refused) == 36)
        assert health(server) == 200
        worker.resume()
        assert Counter(int(sock.recv(12)[-3:]) for sock in socks) == {200: limits.QUEUE, 429: 36}


def test_more_clients_than_open_files_get_429s_and_no_reset(model):
    with Server(model, "-c", 512, launcher=with_open_files(64, 1024)) as server:
        with contextlib.ExitStack() as stack:
            socks = [stack.enter_context(server.connect()) for _ in range(1060)]
            for sock in socks:
                sock.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            statuses = [int(sock.recv(12)[-3:]) for sock in socks]
        assert statuses == [200] * 928 + [429] * 132
        assert "only 928 clients" in server.log
        wait_for(lambda: health(server) == 200)


def test_the_log_is_rotated_and_a_hang_up_is_a_clean_stop(model, tmp_path):
    log = tmp_path / "log"
    with Server(model, "-c", 512, "--log-file", log) as server:
        log.rename(tmp_path / "log.1")
        assert server.http.post(TEXT, json={"prompt": [70] * 600}).status_code == 400
        server.process.send_signal(signal.SIGHUP)
        assert server.exit_code() == 0
    refused, stopped = log.read_text().splitlines()
    assert "400 refused" in refused and "the prompt has 600 tokens, the context 512" in refused
    assert stopped.endswith(" stopped")


def test_sigterm_lets_a_stream_finish_and_the_next_start_is_warm(model, tmp_path):
    flags, ask = ("-c", 4096, "--cache-dir", tmp_path), ENDLESS | {"prompt": "keep this " * 200}
    with Server(model, *flags) as server, server.stream(TEXT, **ask, max_tokens=300) as events:
        worker = server.worker
        next(events)
        worker.suspend()  # so that the reply is sure to be unfinished
        for process in (server.process, worker):  # as systemd signals the whole group
            process.terminate()
        wait_for(lambda: health(server) is None)
        worker.resume()
        *_, last, done = events
        assert (last["timings"]["predicted_n"], done) == (300, "[DONE]")
        assert server.exit_code() == 0 and is_gone(worker)
    with Server(model, *flags) as server:
        assert server.post(TEXT, **ask, max_tokens=1)["timings"]["cache_n"] > 1000


def test_a_damaged_cache_and_then_a_full_disk_change_no_reply(model, tmp_path):
    flags, prompt = ("-c", 512, "--cache-dir", tmp_path, "--cache-ram", 0), "to be or not " * 20
    with Server(model, *flags) as server:
        usual = text(server, prompt=prompt)
        assert server.stop() == 0
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-2000] + bytes(2000))
    with Server(model, *flags) as server:
        worker = server.worker
        worker.rlimit(psutil.RLIMIT_FSIZE, (20_000, 20_000))  # room for the log, not for a prompt
        assert text(server, prompt=prompt) == usual
        wait_for(lambda: "cannot write the prompt cache" in server.log)
        assert text(server, prompt=prompt) == usual
        assert "checksum is wrong" in server.log
        assert server.worker == worker


def test_what_outlasts_the_grace_period_ends_with_an_error(model):
    with Server(model, "-c", 32768, "--shutdown-grace", 0) as server:
        with server.stream(TEXT, **ENDLESS) as events:
            next(events)
            server.process.terminate()
            *_, last = events
        assert last["error"]["code"] == 503 and server.exit_code() == 0


def test_health_is_503_while_loading_and_a_second_signal_ends_all_at_once(model, tmp_path):
    address = str(tmp_path / "s.sock")
    flags = ("-c", 32768, "--host", address, "--shutdown-grace", 600)
    with Server(model, *flags, wait=False) as server:
        transport = httpx.HTTPTransport(uds=address)
        server.http = httpx.Client(base_url="http://localhost", transport=transport, timeout=60)
        assert wait_for(lambda: health(server)) == 503
        wait_for(lambda: health(server) == 200)
        worker = server.worker
        with contextlib.suppress(httpx.TransportError), server.stream(TEXT, **ENDLESS) as events:
            next(events)
            server.process.send_signal(signal.SIGINT)
            wait_for(lambda: "signal again" in server.log)
            server.process.send_signal(signal.SIGINT)
            assert server.exit_code() == 128 + signal.SIGINT
        assert wait_for(lambda: is_gone(worker))
