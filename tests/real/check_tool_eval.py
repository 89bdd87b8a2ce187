"""tool-eval-bench's core scenarios on one file, for slotwise and for llama-server."""

import json
import re
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from benchmarks.server import Server as AnyServer
from tests.agents.install import BENCHMARKS
from tests.real.conftest import FLAGS
from tests.real.install import MODEL, backend

pytestmark = pytest.mark.timeout(7200)

MAX_TOKENS = 400


def evaluate(url, folder):
    report = folder / "report.json"
    command = [BENCHMARKS / "bin/tool-eval-bench", "run", "--base-url", url, "--model", "any"]
    command += ["--short", "--no-think", "--timeout", "1800", "--json-file", report]
    command += ["--no-warmup", "--no-preflight", "--no-probe-engine"]
    command += ["--backend-kwargs", json.dumps({"max_tokens": MAX_TOKENS})]
    subprocess.run(command, cwd=folder, env={"HOME": str(folder)}, check=True, capture_output=True)
    scores = json.loads(report.read_text())["scores"]
    print(f"{scores['total_points']} of {scores['max_points']} points")
    for each in scores["scenario_results"]:
        print(each["scenario_id"], each["points"], each["summary"])
    return scores


@contextmanager
def recording(server):
    """The URL of a proxy, and for each request, its task and what the model wrote, unparsed."""
    turns = []

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            reply = server.http.post(self.path, json=body | {"return_token_ids": True})
            turns.append((body["messages"][1]["content"], raw_output(server, reply)))
            self.send_response_only(reply.status_code)
            self.send_header("content-type", reply.headers["content-type"])
            self.end_headers()
            self.wfile.write(reply.content)

    with HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}", turns
        proxy.shutdown()


def raw_output(server, reply):
    """From its own tokens: a second generation may differ, since batches round differently."""
    bodies = re.findall(r"^(?:data: )?(\{.*)", reply.text, re.MULTILINE)
    choices = [choice for body in bodies for choice in json.loads(body)["choices"]]
    tokens = [token for choice in choices for token in choice["token_ids"]]
    return server.post("/detokenize", tokens=tokens)["content"]


@pytest.fixture(scope="module")
def ours(server, tmp_path_factory):
    with recording(server) as (url, turns):
        return evaluate(url, tmp_path_factory.mktemp("ours")), turns


def test_no_scenario_is_lost_to_a_call_that_went_missing(ours):
    scores, turns = ours
    for scenario in scores["scenario_results"]:
        if scenario["points"] < 2:
            written = [text for task, text in turns if task in scenario["raw_log"]]
            print(
                f"\n{scenario['scenario_id']}: {scenario['summary']}", *map(repr, written), sep="\n"
            )
            names = re.findall(r'\{"name": "(\w+)", "arguments"', "".join(written))
            assert written and all(written)
            assert names == re.findall(r"^tool_call=(\w+)", scenario["raw_log"], re.MULTILINE)


def test_slotwise_scores_higher_than_llama_server(ours, tmp_path):
    theirs = AnyServer([backend("llama-server"), "-m", MODEL, *FLAGS], {}, tmp_path)
    try:
        theirs.start()
        scores = evaluate(f"http://127.0.0.1:{theirs.port}", tmp_path)
    finally:
        theirs.kill()
    assert ours[0]["total_points"] > scores["total_points"]
