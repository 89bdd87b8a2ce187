import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def llama_source():
    """llama.cpp's tree, for its real chat templates and vocabularies."""
    command = [sys.executable, ROOT / "scripts" / "backend.py", "source"]
    folder = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return Path(folder.strip()) / "vendor" / "llama.cpp"
