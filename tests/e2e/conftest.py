"""Servers that all end-to-end tests share. A test leaves them idle and as it found them."""

import pytest

from tests.support.server import Server


@pytest.fixture(scope="session")
def hybrid(hybrid_model, tmp_path_factory):
    """Exact and fast: greedy text never ends, and does not depend on the batch."""
    saved = tmp_path_factory.mktemp("slots")
    with Server(hybrid_model, "-np", 4, "-c", 8192, "--slot-save-path", saved) as server:
        server.saved_slots = saved
        yield server


@pytest.fixture(scope="session")
def smol(smol_model):
    """Real text, and slow enough for a request to be caught in each of its phases."""
    with Server(smol_model, "-np", 2, "-c", 4096, "-b", 128) as server:
        yield server


@pytest.fixture(scope="session")
def weather(scripted_model):
    """Follows tests/support/weather.py's script under Qwen3.5's template, and wants a key."""
    from tests.support.weather import KEY, OTHER_KEY, SCRIPT  # the SDKs are slow to import

    flags = ("-c", 4096, "--temp", 0, "--api-key", f"{KEY},{OTHER_KEY}", "--alias", "weather")
    with Server(scripted_model(SCRIPT), *flags, key=KEY) as server:
        yield server
