"""Codex on a scripted model, configured by `slotwise connect codex`."""

import json
import sys

import pytest

from tests.agents import mcp_server
from tests.agents.install import CODEX
from tests.agents.session import assert_cached, configuration, run_agent, serve
from tests.support.weather import after_tool, after_user, call, says

pytestmark = pytest.mark.timeout(1500)

BEFORE, AFTER = "The colour is red.\n", "The colour is blue.\n"
DONE = says("Edited.", "The note says blue now.")
PATCH = f"*** Begin Patch\n*** Update File: note.txt\n@@\n-{BEFORE}+{AFTER}*** End Patch"
SED = "sed -i s/red/blue/ note.txt && echo replaced"
TIDE = call("mcp__tides__high_tide", harbour="Brest")
SPAWN = call("collaboration__spawn_agent", task_name="sum", message="Add.", fork_turns="none")
# Each cue is the end of what the agent's own tool returns.
SCRIPT = {
    after_user("Use the shell."): says("Look.", call("exec_command", cmd="cat note.txt")),
    after_tool(BEFORE.strip()): says("Red.", call("exec_command", cmd=SED)),
    after_tool("replaced"): DONE,
    after_user("Use a patch."): says("Patch.", call("apply_patch", input=PATCH)),
    after_tool("M note.txt"): DONE,
    after_user("Ask for the tide."): says("Ask.", TIDE),
    after_user("Search for the tide."): says("Search.", call("tool_search", query="tide")),
    after_tool("}"): says("Found.", TIDE),
    after_tool("Brest at 06:40"): says("Known.", "High tide is at 06:40."),
    after_user("Delegate."): says("Hand over.", SPAWN),
    after_tool('/sum"}'): says("Wait.", call("collaboration__wait_agent", timeout_ms=900000)),
    after_user("Add."): says("My task.", "Five"),
    after_user("Five"): says("Back.", "The sub-agent says five."),
}
# Codex offers its patch tool, which has a Lark grammar, and its tool search only to models that it
# knows by name.
KNOWN_MODEL = ("-m", "gpt-5.5")

QUIET = """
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
TIDES = f"""
[mcp_servers.tides]
command = {json.dumps(sys.executable)}
args = [{json.dumps(mcp_server.__file__)}]
required = true
"""


@pytest.fixture(scope="module")
def server(scripted_model):
    with serve(scripted_model(SCRIPT)) as server:
        yield server


@pytest.fixture
def codex(server, sandbox):
    """Every run has the MCP server, so that runs share their tools, and with them the cache."""
    sandbox.write(".codex/config.toml", configuration(server, "codex") + QUIET + TIDES)
    command = [CODEX / "node_modules/.bin/codex", "exec", "-s", "workspace-write"]
    command += ["-c", "check_for_update_on_startup=false"]
    return lambda *words: run_agent(server, sandbox, *command, *words)


@pytest.mark.parametrize(
    ("words", "calls"),
    [(["Use the shell."], 2), ([*KNOWN_MODEL, "Use a patch."], 1)],
    ids=["shell", "patch"],
)
def test_it_edits_a_file(codex, sandbox, words, calls):
    note = sandbox.project / "note.txt"
    note.write_text(BEFORE)
    answer, prompts = codex(*words)
    assert note.read_text() == AFTER, answer
    assert "The note says blue now." in answer
    assert_cached(prompts[1:], steps=calls)


@pytest.mark.parametrize(
    ("words", "calls"),
    [(["Ask for the tide."], 1), ([*KNOWN_MODEL, "Search for the tide."], 2)],
    ids=["offered", "searched"],
)
def test_it_calls_an_mcp_tool(codex, words, calls):
    answer, prompts = codex(*words)
    assert "High tide is at 06:40." in answer
    assert_cached(prompts[1:], steps=calls)


def test_a_sub_agent_gets_its_task_and_its_answer_comes_back(codex):
    answer, prompts = codex("-c", "features.multi_agent_v2=true", "Delegate.")
    assert "The sub-agent says five." in answer
    # The sub-agent has a shorter prompt of its own.
    main = [prompt for prompt in prompts[1:] if prompt.total > prompts[0].total]
    assert_cached(main, steps=2)
