import os

import pytest

from tests.real.install import MODEL
from tests.support.server import Server

FLAGS = ("-c", "8192", "-np", "1", "-t", os.environ.get("THREADS", "-1"), "--temp", "0")


@pytest.fixture(scope="session")
def server():
    with Server(MODEL, *FLAGS) as server:
        server.http.timeout = 900
        yield server
