"""Recorded agents: their file, the jobs made of them, and slotwise on the simulated GPU."""

import json
import shutil
import sys
from dataclasses import replace

import pytest

from benchmarks import inputs, race
from benchmarks.__main__ import contenders, parse
from benchmarks.client import Reply, RunFailed
from benchmarks.replay import agentperf, qwen, recordings
from benchmarks.replay.agents import COMPACT, Team, check_as_recorded, delegating
from benchmarks.report import speed_rows
from benchmarks.workloads import recorded
from tests.support.random_models import write_hybrid

JOBS = {job.name: job for job in recorded.JOBS}
PARAMETERS = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}},
    "required": ["path"],
}
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": PARAMETERS}}]


def call(path, name="read"):
    arguments = json.dumps({"path": path, "lines": 5})
    return {"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}


def line(task="the café's menu", thinking=False):
    """An agent that reads a file, then two at once, and then answers."""
    thought = {"reasoning_content": f"I must check {task}."} if thinking else {}
    result = {"role": "tool", "tool_call_id": "c", "content": f"Some of {task}."}
    messages = [
        {"role": "system", "content": "You review files."},
        {"role": "user", "content": f"Check {task}."},
        {"role": "assistant", "content": "I will look.", "tool_calls": [call("a.txt")], **thought},
        result,
        {"role": "assistant", "content": None, "tool_calls": [call("b.txt"), call("c.txt")]},
        result,
        result,
        {"role": "assistant", "content": f"All is well with {task}.", **thought},
    ]
    return {"id": task, "tools": TOOLS, "messages": messages}


def turns(**options):
    return recordings.parse("test", json.dumps(line(**options)))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("recordings") / "agents.jsonl"
    lines = [line("the café's menu" + " again" * n, thinking=n % 2) for n in range(4)]
    text = "".join(json.dumps(each, ensure_ascii=False) + "\r\n\r\n" for each in lines)
    path.write_text(text, encoding="utf-8-sig")
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its vocabulary has room for the simulated head's wrong guesses."""
    path = tmp_path_factory.mktemp("replay") / "weightless.gguf"
    return write_hybrid(path, vocab=4096, weightless=True, template=inputs.qwen_template())


@pytest.mark.skipif(sys.platform != "linux", reason="the device is preloaded")
def test_slotwise_says_what_was_recorded_on_the_simulated_gpu(file, model):
    job = replace(JOBS["recorded-compaction"], recordings=4, context=16_384)
    workload = recorded.simulated(job, recorded.Options(file, speed=100), lambda: model)
    result = race.race(workload, race.slotwise(inputs.ROOT))
    (run,) = result.ours.runs
    assert len(run.generated) == 2 * (3 + 1 + 1)  # a lead's turns, its sub-agent's and its summary
    assert run.computed < sum(run.prompt_tokens) / 2
    assert 0 < run.figures[1] < 100
    assert [row[:2] for row in speed_rows(result)] == [
        ["recorded-compaction (simulated)", "all done, s"],
        ["recorded-compaction (simulated)", "device busy, %"],
    ]


def test_a_real_model_answers_freely_and_is_not_labelled_simulated(file, model, monkeypatch):
    monkeypatch.setattr(qwen, "weightless", lambda: model)
    monkeypatch.setattr(recorded, "FREE_REPLY", 8)
    options = ["--recordings", file, "--model", inputs.agent_hybrid(), "--turns", 2]
    _, (workload,) = parse(["recorded-offload", "--flags=-t 1", *map(str, options)])
    result = race.race(workload, race.slotwise(inputs.ROOT))
    assert result.ours.runs[0].generated == [8] * 6
    assert [row[:2] for row in speed_rows(result)] == [
        ["recorded-offload", "all done, s"],
        ["recorded-offload", "generated, tokens/s"],
        ["recorded-offload", "longest gap, s"],
    ]


def streamed(*deltas):
    events = [{"choices": [{"delta": delta}]} for delta in deltas] + [{"choices": [], "usage": {}}]
    return Reply({}, 0, [(n, f"data: {json.dumps(e)}\n\n".encode()) for n, e in enumerate(events)])


@pytest.mark.parametrize(
    "wrong",
    [
        {"content": "I will"},
        {"reasoning_content": "Hm."},
        {"tool_calls": []},
        {"tool_calls": [call("other.txt") | {"index": 0}]},
        {"tool_calls": [call("a.txt", name="write") | {"index": 0}]},
        {"tool_calls": [{"index": 0, "function": {"name": "read", "arguments": "{"}}]},
    ],
)
def test_any_difference_from_the_recording_fails_the_run(wrong):
    right = {"content": "I will look.\n", "tool_calls": [call("a.txt") | {"index": 0}]}
    check_as_recorded({turns()[0]: streamed(right)})
    with pytest.raises(RunFailed, match="not as recorded, such as test, turn 1"):
        check_as_recorded({turns()[0]: streamed(right | wrong)})


def test_a_tool_call_ends_a_gap_and_an_empty_event_does_not():
    reply = streamed({"content": "a"}, {}, {"tool_calls": [{"index": 0}]}, {"content": "b"})
    assert reply.longest_gap == 2


def test_compaction_puts_a_summary_in_place_of_the_history():
    lead, helper = turns(), turns(task="a part")
    first, team, second, asking, last = delegating(lead, [helper])
    assert (first, team, second) == (lead[0], Team([helper[:1]], at_once=1), lead[1])
    assert asking.messages == [*lead[2].messages, {"role": "user", "content": COMPACT}]
    assert [message["role"] for message in last.messages] == ["system", "user", "user"]
    assert last.messages[2]["content"].endswith(asking.answer["content"])
    assert "I will look." in asking.answer["content"]
    assert last.answer == lead[2].answer


def test_a_recording_ends_where_it_outgrows_a_slot(file, model):
    options = recorded.Options(file)
    second = sum(map(len, qwen.tokens(model, options.read()[0][1])))
    job = replace(JOBS["recorded-one"], recordings=1, context=second + recorded.DRAFT_ROOM)
    assert list(recorded.gather(job, options, model).turns()) == options.read()[0][:2]
    with pytest.raises(RunFailed, match="line 1, turn 1 is longer than a slot"):
        recorded.gather(replace(job, context=256), options, model)
    with pytest.raises(RunFailed, match="takes 8 recordings, and the file has 4"):
        recorded.gather(JOBS["recorded-crowd"], options, model)


def changed(place, **fields):
    messages = line()["messages"]
    messages[place] = messages[place] | fields
    return json.dumps(line() | {"messages": messages})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "truncated"),
        ("[]", "Expected `object`"),
        ("{}", "missing required field `messages`"),
        ('{"messages": []}', "needs a user's message"),
        (json.dumps(line() | {"tools": []}), "messages[2] calls 'read', which `tools` lacks"),
        (changed(1, role="human"), "`$.messages[1].role`"),
        (changed(3, role="system"), "only the first message"),
        (changed(1, content=None), "messages[1] has neither"),
        (
            changed(2, tool_calls=[{"id": "c", "function": {"name": "read", "arguments": "[]"}}]),
            "messages[2] has arguments that are not a JSON object",
        ),
    ],
)
def test_a_bad_recording_is_refused_with_its_line_and_cause(text, cause, tmp_path, capsys):
    (path := tmp_path / "bad.jsonl").write_text(f"{json.dumps(line())}\n{text}\n")
    with pytest.raises(SystemExit):
        parse(["--recordings", str(path)])
    error = capsys.readouterr().err
    assert "bad.jsonl, line 2 is not a recording" in error
    assert cause in error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--recordings", "missing.jsonl"], "cannot read missing.jsonl"),
        (["--recordings", "/dev/null"], "holds no recording"),
        (["--model", __file__], "as a GGUF"),
        (["--baseline", "/"], "not a checkout of slotwise"),
        (["prose", "--speed", "8"], "--speed only applies to the recorded workloads"),
        (["--speed", "0"], "must be above 0"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(arguments, cause, capsys):
    with pytest.raises(SystemExit):
        parse(arguments)
    assert cause in capsys.readouterr().err


def test_a_wheel_with_another_checksum_is_not_kept(tmp_path, monkeypatch):
    def pip(command, **_):
        name = f"agentperf_local-{agentperf.VERSION}-py3-none-any.whl"
        shutil.copy(__file__, f"{command[command.index('-d') + 1]}/{name}")
        return agentperf.subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(inputs, "CACHE", tmp_path)
    monkeypatch.setattr(agentperf.subprocess, "run", pip)
    with pytest.raises(RunFailed, match="does not match its checksum"):
        agentperf.read()
    assert not list(tmp_path.iterdir())


def test_a_baseline_runs_its_own_source_and_has_no_goals(tmp_path, capsys):
    (package := tmp_path / "server" / "slotwise").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "__main__.py").write_text("print('I am the baseline.')")
    arguments, (workload,) = parse(["cold-history", "--baseline", str(tmp_path)])
    assert (workload.tuned, workload.metrics[0].goal) == ((), None)
    _, baseline = contenders(workload, arguments)
    with pytest.raises(RunFailed, match="baseline: the server did not start"):
        race.measure(workload, baseline)
    assert "I am the baseline." in capsys.readouterr().err
