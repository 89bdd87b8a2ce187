"""The benchmark's arithmetic and checks. Nothing here is timed."""

import pytest

from benchmarks.client import Reply, RunFailed
from benchmarks.race import Contender, Result, Run, check_equal_work
from benchmarks.report import speed_rows
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.caching import fewest_tokens


def run(*figures, prompt=10, generated=5):
    return Run(figures, [prompt], [generated], computed=prompt, drafted=0, accepted=0, resident=[1])


def contender(*rounds, flags=""):
    return Contender("server", [], flags, [run(*figures) for figures in rounds])


def test_a_shorter_time_is_an_advantage_and_each_goal_gets_a_verdict():
    ours, same = contender([1], [2], [4]), contender([3], [8], [8])
    tuned = contender([1], [1], [1], flags="-x")
    (row,) = speed_rows(Result(WORKLOADS["reprint"], ours, same, tuned))
    assert row[2:7] == ["2", "8", "3.00 (2.00 to 4.00)", "1 (`-x`)", "0.50 (0.25 to 1.00)"]
    assert row[7] == "2.5x: met; 1x tuned: **missed**"


def test_a_lower_rate_is_a_loss():
    (row,) = speed_rows(Result(WORKLOADS["overhead"], contender([90]), contender([100]), None))
    assert row[4:] == ["0.90 (0.90 to 0.90)", "", "", "1x: **missed**"]


@pytest.mark.parametrize("other", [run(prompt=11), run(generated=4)])
def test_unequal_work_fails_the_race(other):
    with pytest.raises(RunFailed, match="lengths differ"):
        check_equal_work(WORKLOADS["prose"], run(), other)


def test_the_fewest_tokens_count_each_prefix_once():
    assert fewest_tokens([[1, 2, 3], [7], [1, 2, 4, 5], [1, 2, 3], [1, 9, 3]]) == 8


def test_only_text_counts_as_progress_and_arrives_with_its_last_byte():
    chunks = [
        (1, b': ping\n\ndata: {"choices":[{"delta":{"content":""}}]}\n\n'),
        (2, b'data: {"choices":[{"delta":{"con'),
        (3, b'tent":"Hi"}}]}\n\n'),
        (4, b'data: {"choices":[],"usage":{"completion_tokens":1}}\n\ndata: [DONE]\n\n'),
    ]
    reply = Reply({}, 0, chunks)
    assert (reply.pieces, reply.ended, reply.generated) == ([(3, "Hi")], 4, 1)
    with pytest.raises(RunFailed, match="without its usage"):
        _ = Reply({}, 0, chunks[:3]).text


def test_a_busy_device_has_a_floor_and_no_ratio():
    ours, same, tuned = contender([8, 80]), contender([20, 60]), contender([10, 70], flags="-x")
    done, busy = speed_rows(Result(WORKLOADS["recorded-four"], ours, same, tuned))
    assert (done[4], done[6]) == ("2.50 (2.50 to 2.50)", "1.25 (1.25 to 1.25)")
    assert done[7] == "1.25x tuned: met"
    assert busy[2:] == ["80", "60", "", "70 (`-x`)", "", "at least 90: **missed**"]
