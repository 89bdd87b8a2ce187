import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.fixture(scope="session")
def llama_server():
    command = [sys.executable, ROOT / "scripts" / "backend.py", "llama-server"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
