"""What the agents' tests share: a scripted server, its configuration, and the cache's figures."""

import re
from typing import NamedTuple

from tests.support.command import slotwise
from tests.support.server import Server
from tests.support.weather import KEY


class PromptUsage(NamedTuple):
    total: int
    cached: int

    def __str__(self):
        return f"{self.cached} of {self.total} cached ({self.cached / self.total:.1%})"


def serve(model, *flags):
    """A token of a scripted model is a byte, so prompts are about four times their usual length."""
    return Server(model, "-c", 131072, "--temp", 0, "--api-key", KEY, *flags)


def configuration(server, *words):
    done = slotwise("connect", *words, "--url", server.url, env={"LLAMA_API_KEY": KEY})
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_agent(server, sandbox, *command, **env):
    """The agent's output, and the usage of each of its requests, none of which may fail."""
    logged = len(server.log)
    output = sandbox.run(*command, LLAMA_API_KEY=KEY, **env)
    log = server.log[logged:]
    assert not re.search(r" POST \S+ \d+ (refused|error)", log), log
    found = re.findall(r"prompt (\d+) \((\d+) cached", log)
    return output, [PromptUsage(int(total), int(cached)) for total, cached in found]


def assert_cached(prompts, *, steps):
    print("", *prompts, sep="\n  ")
    assert len(prompts) == steps
    assert all(prompt.cached > 0.95 * prompt.total for prompt in prompts)
