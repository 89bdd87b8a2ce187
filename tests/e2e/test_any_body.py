"""No body, on any route, gives a 500 or harms the worker."""

import random
import re

import pytest
from msgspec import structs

from slotwise.core.sampling import Sampling
from slotwise.core.settings import Settings
from slotwise.web.routes import routers
from slotwise.web.routing import body_type
from tests.support.bodies import Bodies
from tests.support.fuzzing import SCALE, SEED
from tests.support.random_models import write_hybrid
from tests.support.rerankers import CrossEncoder
from tests.support.server import Server, events

COUNT = 60 * SCALE
ROUTES = [route for router in routers(Settings()) for route in router.routes]
PATHS = [route.path for route in ROUTES if route.include_in_schema and body_type(route.endpoint)]
SERVERS = {"/embeddings": "embedder", "/rerank": "reranker"}
FIM_PARTS = ("pre", "suf", "mid")
READ_BYTES = 20_000  # of a stream, before hanging up


@pytest.fixture(scope="module")
def generator(tmp_path_factory, real_template):
    """Its model writes any token, so the output parsers get noise as well."""
    folder = tmp_path_factory.mktemp("any")
    fim = {f"tokenizer.ggml.fim_{part}_token_id": 1 + i for i, part in enumerate(FIM_PARTS)}
    template = real_template("Qwen3.5-4B")
    model = write_hybrid(folder / "noisy.gguf", emit_all=True, template=template, metadata=fim)
    with Server(model, "-c", 4096, "-n", 12, "--slot-save-path", folder) as server:
        yield server


@pytest.fixture(scope="module")
def embedder(dense_model):
    with Server(dense_model, "-c", 512, "--embeddings", "--pooling", "mean") as server:
        yield server


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    with Server(CrossEncoder().write(tmp_path_factory.mktemp("any") / "bert.gguf")) as server:
        yield server


def outcome(server, path, body):
    """The status, and the field blamed. An error that ends a stream shows in the log."""
    with server.http.stream("POST", path, content=body) as response:
        if response.headers["content-type"] != "text/event-stream":
            response.read()
            error = {} if response.is_success else response.json()["error"]
            return response.status_code, error.get("param") or error.get("message")
        for _ in events(response):
            if response.num_bytes_downloaded > READ_BYTES:
                break
        return 200, None


@pytest.mark.parametrize("path", PATHS)
def test_any_body_gets_an_answer_or_a_refusal(request, path):
    server = request.getfixturevalue(SERVERS.get(path.removeprefix("/v1"), "generator"))
    spec, worker = server.http.get("/openapi.json").json(), server.worker
    schema = spec["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    chance = random.Random(f"{SEED}{path}")
    bodies, statuses, blamed = Bodies(chance, schema, spec["components"]["schemas"]), set(), None
    for _ in range(COUNT):
        action = chance.choice(["save", "restore", "erase"])
        url, body = path.replace("{id_slot}", f"0?action={action}"), bodies.next(blamed)
        logged = len(server.log)
        status, blamed = outcome(server, url, body)
        statuses.add(status)
        assert status in (200, 400, 404), (body, server.log[logged:])
        assert " error" not in server.log[logged:], (body, server.log[logged:])
    assert 200 in statuses and server.worker == worker


@pytest.mark.parametrize("chain", [{}, {"mirostat": 1}, {"mirostat": 2}], ids=str)
def test_every_sampling_number_at_its_extremes_still_gives_tokens(hybrid, chain):
    active = {"dry_multiplier": 1, "dynatemp_range": 0.5, "xtc_probability": 0.5, "top_k": 0}
    body = {"prompt": "ababab " * 3, "max_tokens": 3, "n_probs": 2, "post_sampling_probs": True}
    failures = []
    for field in structs.fields(Sampling):
        extremes = {float: (-1e9, 1e-300, 1e-38, 1e9), int: (-1, 2**31 - 1)}.get(field.type, ())
        for value in extremes if not chain or re.search("miro|temp", field.name) else ():
            response = hybrid.http.post(
                "/v1/completions", json=body | active | chain | {field.name: value}
            )
            if not response.is_success and response.json()["error"]["param"] != field.name:
                failures.append((field.name, value, response.text))
    assert not failures
