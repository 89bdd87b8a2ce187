import os
import threading
from contextlib import suppress

import psutil
import pytest

from slotwise.core import effort, sandbox
from tests.support.server import wait_for

ENDLESS = (sum, range(10**15))  # native code that never looks at Python's signals


def test_a_result_or_an_error_comes_back_from_another_process():
    process = sandbox.new()
    assert process.call(1, os.getpid) != os.getpid()
    with pytest.raises(ValueError, match="invalid literal"):
        process.call(1, int, "x")


@pytest.mark.parametrize("work", [ENDLESS, (bytearray, 2 * sandbox.MEMORY), (os.abort,)])
def test_time_memory_or_a_crash_ends_one_sandbox_alone(work):
    parent = sandbox.new()
    with pytest.raises(sandbox.Exhausted):
        parent.fork().call(0.1 if work is ENDLESS else 60, *work)
    assert parent.call(1, abs, -1) == 1


def test_a_sandbox_ends_with_its_last_reference():
    pid = sandbox.new().call(1, os.getpid)
    wait_for(lambda: not psutil.pid_exists(pid))


def test_a_call_is_ended_when_nobody_wants_it():
    process, unwanted = sandbox.new(), threading.Event()
    pid = process.call(1, os.getpid)
    with effort.until(unwanted), pytest.raises(effort.GivenUp, match="left"):
        unwanted.set()
        process.call(600, *ENDLESS)
    wait_for(lambda: not psutil.pid_exists(pid))


def test_a_sandbox_s_time_counts_against_its_thread_s_limit():
    with effort.limited(0.05, "too long"), pytest.raises(effort.GivenUp, match="too long"):
        with suppress(sandbox.Exhausted):
            sandbox.call(0.1, *ENDLESS)
        effort.check()


def test_a_sandbox_is_used_again_while_it_lives():
    pid = sandbox.call(1, os.getpid)
    assert sandbox.call(1, os.getpid) == pid
    psutil.Process(pid).kill()
    wait_for(lambda: not psutil.pid_exists(pid))
    assert sandbox.call(1, os.getpid) != pid
