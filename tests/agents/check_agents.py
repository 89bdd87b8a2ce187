"""Real coding agents read and edit a file, configured by `slotwise connect`: `make test-agents`."""

import re

import pytest

from tests.agents.install import CODEX, OPENCODE
from tests.support.command import slotwise
from tests.support.server import Server
from tests.support.weather import KEY, after_tool, after_user, call, says

pytestmark = pytest.mark.timeout(1500)

BEFORE, AFTER = "The colour is red.\n", "The colour is blue.\n"
DONE = says("Edited.", "The note says blue now.")
PATCH = f"*** Begin Patch\n*** Update File: note.txt\n@@\n-{BEFORE}+{AFTER}*** End Patch"
SED = "sed -i s/red/blue/ note.txt && echo replaced"
# Each cue is the end of what the agent's own tool returns.
SCRIPT = {
    after_user("Use the shell."): says("Look.", call("exec_command", cmd="cat note.txt")),
    after_tool(BEFORE.strip()): says("Red.", call("exec_command", cmd=SED)),
    after_tool("replaced"): DONE,
    after_user("Use a patch."): says("Patch.", call("apply_patch", input=PATCH)),
    after_tool("M note.txt"): DONE,
    after_user("recolour"): says("Read.", call("read", filePath="note.txt")),
    after_tool("</content>"): says(
        "It is red.", call("edit", filePath="note.txt", oldString="red", newString="blue")
    ),
    after_tool("successfully."): DONE,
}

CODEX_QUIET = """
[analytics]
enabled = false
[feedback]
enabled = false
[otel]
exporter = "none"
metrics_exporter = "none"
[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false
in_app_updates = false
"""
OPENCODE_OFF = (
    "AUTOUPDATE MODELS_FETCH LSP_DOWNLOAD DEFAULT_PLUGINS CLAUDE_CODE EXTERNAL_SKILLS SHARE"
)
OPENCODE_QUIET = {f"OPENCODE_DISABLE_{name}": "1" for name in OPENCODE_OFF.split()} | {
    "OPENCODE_PURE": "1",
    "npm_config_offline": "true",
}


@pytest.fixture(scope="module")
def server(scripted_model):
    """A token is a byte here, so prompts are about four times their usual length."""
    with Server(scripted_model(SCRIPT), "-c", 131072, "--temp", 0, "--api-key", KEY) as server:
        yield server


@pytest.fixture
def task(server, sandbox, request):
    """Runs an agent, and checks the edit and the cache."""
    note = sandbox.project / "note.txt"
    note.write_text(BEFORE)

    def run(*command, steps, **env):
        logged = len(server.log)
        answer = sandbox.run(*command, LLAMA_API_KEY=KEY, **env)
        log = server.log[logged:]
        assert note.read_text() == AFTER, answer + log
        assert "The note says blue now." in answer
        assert not re.search(r" (refused|error) in ", log), log
        prompts = [tuple(map(int, m)) for m in re.findall(r"prompt (\d+) \((\d+) cached", log)]
        # A request for the session's title has a short prompt of its own.
        main = [(total, cached) for total, cached in prompts if total > max(prompts)[0] / 2]
        print(f"\n{request.node.name}:", ", ".join(f"{c} of {t} cached" for t, c in main))
        assert len(main) == steps
        assert all(cached > 0.95 * total for total, cached in main[1:])

    return run


def configuration(server, *words):
    done = slotwise("connect", *words, "--url", server.url, env={"LLAMA_API_KEY": KEY})
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("words", "steps"),
    [
        (["Use the shell."], 3),
        # Codex offers its patch tool, which has a Lark grammar, only to models that it knows.
        (["-m", "gpt-5.5", "Use a patch."], 2),
    ],
    ids=["shell", "patch"],
)
def test_codex(server, sandbox, task, words, steps):
    sandbox.write(".codex/config.toml", configuration(server, "codex") + CODEX_QUIET)
    codex = CODEX / "node_modules/.bin/codex"
    flags = ("-s", "workspace-write", "-c", "check_for_update_on_startup=false")
    task(codex, "exec", *flags, *words, steps=steps)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_opencode(server, sandbox, task, api):
    sandbox.write(".config/opencode/opencode.json", configuration(server, "opencode", "--api", api))
    opencode = next(OPENCODE.glob("node_modules/*/bin/opencode"))
    task(opencode, "run", "recolour", steps=3, **OPENCODE_QUIET)
