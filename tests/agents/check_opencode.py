"""opencode reads and edits a file on each protocol, configured by `slotwise connect opencode`."""

import pytest

from tests.agents.install import OPENCODE
from tests.agents.session import assert_cached, configuration, run_agent, serve
from tests.support.weather import after_tool, after_user, call, says

pytestmark = pytest.mark.timeout(1500)

# Each cue is the end of what the agent's own tool returns.
SCRIPT = {
    after_user("recolour"): says("Read.", call("read", filePath="note.txt")),
    after_tool("</content>"): says(
        "It is red.", call("edit", filePath="note.txt", oldString="red", newString="blue")
    ),
    after_tool("successfully."): says("Edited.", "The note says blue now."),
}
OFF = "AUTOUPDATE MODELS_FETCH LSP_DOWNLOAD DEFAULT_PLUGINS CLAUDE_CODE EXTERNAL_SKILLS SHARE"
QUIET = {f"OPENCODE_DISABLE_{name}": "1" for name in OFF.split()} | {
    "OPENCODE_PURE": "1",
    "npm_config_offline": "true",
}


@pytest.fixture(scope="module")
def server(scripted_model):
    with serve(scripted_model(SCRIPT)) as server:
        yield server


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_it_edits_a_file(server, sandbox, api):
    note = sandbox.project / "note.txt"
    note.write_text("The colour is red.\n")
    sandbox.write(".config/opencode/opencode.json", configuration(server, "opencode", "--api", api))
    opencode = next(OPENCODE.glob("node_modules/*/bin/opencode"))
    answer, prompts = run_agent(server, sandbox, opencode, "run", "recolour", **QUIET)
    assert note.read_text() == "The colour is blue.\n", answer
    assert "The note says blue now." in answer
    # A request for the session's title has a short prompt of its own.
    _first, *later = (prompt for prompt in prompts if prompt.total > max(prompts).total / 2)
    assert_cached(later, steps=2)
