import os
import subprocess

import pytest

from tests.agents.install import CODEX


class Sandbox:
    """A scratch HOME and project, and an environment with nothing of the user's in it."""

    def __init__(self, folder):
        self.home, self.project = folder / "home", folder / "project"
        self.home.mkdir()
        self.project.mkdir()
        ripgrep = next(CODEX.glob("**/rg")).parent  # opencode would download its own
        self.env = {"HOME": str(self.home), "PATH": f"{os.environ['PATH']}:{ripgrep}"}
        self.run("git", "init", "-q")

    def write(self, name, text):
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        (self.home / name).write_text(text)

    def run(self, *command, **env):
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.project,
            env=self.env | env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=1200,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    routes = subprocess.run(["ip", "route"], capture_output=True, check=True).stdout
    assert not routes, "use `make test-agents`, which leaves the clients no network but loopback"


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)
