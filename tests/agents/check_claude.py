"""Claude Code on a scripted model, configured by `slotwise connect claude`."""

import json
import struct
import zlib
from typing import NamedTuple

import pytest

from tests.agents.install import CLAUDE
from tests.agents.session import assert_cached, configuration, run_agent, serve
from tests.support.weather import after_tool, after_user, call, says

pytestmark = pytest.mark.timeout(1500)

THOUGHT = "A new session, which starts with a greeting."
SUMMARY = "They showed a screenshot."
# Claude Code puts a description of its environment after a session's first message, where the
# script cannot see past it. So a session opens with a greeting, and any unknown cue gets "Ready."
SCRIPT = {
    after_user(""): says(THOUGHT, "Ready."),
    "<think>\n\n</think>\n\n": "Ready at once.<|im_end|>",
    f"{THOUGHT[:20]}\n</think>\n\n": "Cut short.<|im_end|>",
    after_user("Any jobs?"): says("Find it.", call("ToolSearch", query="select:CronList")),
    after_tool("}"): says("Loaded.", call("CronList")),
    after_tool("No scheduled jobs."): says("Empty.", "There are none."),
    after_user("Delegate."): says("Hand over.", call("Agent", description="Greet", prompt="Hi.")),
    after_tool("notification."): says("Launched.", "It is at work."),
    after_user("</task-notification>\n</system-reminder>"): says("Back.", "It has finished."),
    after_user("@shot.png"): says("Blind.", "I cannot see it."),
    after_user("And now?"): says("Go on.", "Still here."),
    after_user("fail the task."): says("Sum up.", f"<summary>{SUMMARY}</summary>"),
}
NO_TOOLS = ("--tools", "", "--system-prompt", "Be brief.")  # a short prompt, for a cold server


class Turn(NamedTuple):
    events: list
    prompts: list

    @property
    def answer(self):
        return self.last("result")["result"]

    def last(self, kind):
        return [e for e in self.events if kind in (e["type"], e.get("subtype"))][-1]

    def blocks(self, kind):
        messages = [event["message"] for event in self.events if event["type"] == "assistant"]
        return [block for m in messages for block in m["content"] if block["type"] == kind]


class Claude:
    """One session. Each message is a run of the command, which continues the run before."""

    def __init__(self, server, sandbox, *flags):
        self._server, self._sandbox = server, sandbox
        sandbox.write("slotwise.json", configuration(server, "claude"))
        program = next(CLAUDE.glob("node_modules/@anthropic-ai/*/claude"))
        self._command = [program, "--settings", sandbox.home / "slotwise.json", *flags]
        self._command += ["--output-format", "stream-json", "--verbose"]
        self.greeting = self.say("Hello.")
        self._command.append("--continue")

    def say(self, text):
        output, prompts = run_agent(self._server, self._sandbox, *self._command, "-p", text)
        return Turn([json.loads(line) for line in output.splitlines()], prompts)


def png():
    """One black pixel."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 0)
    chunks = map(chunk, [header, b"IDAT" + zlib.compress(b"\0\0"), b"IEND"])
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


@pytest.fixture(scope="module")
def model(scripted_model):
    return scripted_model(SCRIPT)


@pytest.fixture(scope="module")
def server(model):
    with serve(model) as server:
        yield server


@pytest.fixture
def claude(server, sandbox):
    claude = Claude(server, sandbox)
    assert claude.greeting.answer == "Ready."
    return claude


def test_a_tool_search_keeps_the_cache_and_the_found_tool_is_called(claude):
    turn = claude.say("Any jobs?")
    assert [block["name"] for block in turn.blocks("tool_use")] == ["ToolSearch", "CronList"]
    assert turn.answer == "There are none."
    assert_cached(turn.prompts, steps=3)
    offered = turn.last("init")["tools"]
    assert "WebFetch" in offered and "WebSearch" not in offered


def test_a_sub_agent_works_beside_the_conversation(claude):
    turn = claude.say("Delegate.")
    assert turn.last("task_notification")["summary"] == "Ready."
    assert turn.answer == "It has finished."
    # The sub-agent has a shorter prompt of its own.
    main = [prompt for prompt in turn.prompts if prompt.total >= turn.prompts[0].total]
    assert (len(main), len(turn.prompts)) == (3, 4)
    print("", *main, sep="\n  ")
    # Its reports are long, so the measure is what the conversation had before them.
    assert all(prompt.cached > 0.99 * main[0].total for prompt in main)


def test_the_conversation_goes_on_after_an_image_and_is_compacted(claude, server, sandbox):
    (sandbox.project / "shot.png").write_bytes(png())
    image, later = claude.say("Look at @shot.png"), claude.say("And now?")
    assert (image.answer, later.answer) == ("I cannot see it.", "Still here.")
    assert "a note in place of each 'image'" in server.log
    assert_cached(image.prompts + later.prompts, steps=2)

    compaction = claude.say("/compact")
    assert compaction.last("compact_boundary")
    assert SUMMARY in json.dumps(compaction.events)
    (prompt,) = compaction.prompts
    print(" ", prompt)
    assert prompt.cached > 0.99 * later.prompts[0].total  # only the request for a summary is new
    assert claude.say("Go on.").answer == "Ready."


@pytest.mark.parametrize(
    ("flags", "thoughts", "answer"),
    [
        (["--reasoning", "off"], [], "Ready at once."),
        (["--reasoning-budget", 20], [THOUGHT[:20]], "Cut short."),
    ],
    ids=["off", "budget"],
)
def test_the_server_s_reasoning_flags_hold(model, sandbox, flags, thoughts, answer):
    with serve(model, *flags) as server:
        greeting = Claude(server, sandbox, *NO_TOOLS).greeting
    assert [block["thinking"] for block in greeting.blocks("thinking")] == thoughts
    assert greeting.answer == answer


def test_the_client_turns_thinking_off(server, sandbox):
    """It then leaves `thinking` out, and still sends its effort."""
    sandbox.env["MAX_THINKING_TOKENS"] = "0"
    assert Claude(server, sandbox, *NO_TOOLS).greeting.answer == "Ready at once."
