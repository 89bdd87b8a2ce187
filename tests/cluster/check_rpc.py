"""One model over two RPC workers on loopback."""

from tests.support.devices import RpcWorker, closed_port
from tests.support.offloading import (
    FLAGS,
    PROMPTS,
    assert_serves_like_the_cpu,
    complete,
)
from tests.support.server import Server, wait_for


def test_two_workers_give_the_local_output(hybrid_model):
    with RpcWorker() as first, RpcWorker() as second:
        endpoints = f"{first.endpoint},{second.endpoint}"
        assert_serves_like_the_cpu(hybrid_model, "RPC0,RPC1", "--rpc", endpoints, "-ts", "1,1")


def test_a_worker_that_is_down_stops_the_start(hybrid_model):
    with RpcWorker() as worker, closed_port() as holder:
        down = "{}:{}".format(*holder.getsockname())
        with Server(hybrid_model, "--rpc", f"{worker.endpoint},{down}", wait=False) as server:
            assert server.exit_code() == 1
            assert f"cannot reach the RPC worker at {down}" in server.log


def test_the_server_recovers_when_a_dead_worker_comes_back(hybrid_model):
    with RpcWorker() as worker, Server(hybrid_model, *FLAGS, "--rpc", worker.endpoint) as server:
        expected = complete(server, PROMPTS[0])["content"]
        worker.close()
        with RpcWorker(port=worker.port):
            server.http.post("/completion", json={"prompt": PROMPTS[1], "n_predict": 4})
            wait_for(lambda: "restarting the engine" in server.log)
            wait_for(lambda: server.http.get("/health").status_code == 200)
            assert complete(server, PROMPTS[0])["content"] == expected
