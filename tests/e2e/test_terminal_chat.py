"""`slotwise chat`, with a model of its own and with a running server."""

import contextlib
import os
import pty
import signal
import socket
import sys
import threading

import psutil
import pytest

from tests.support.command import refusal, slotwise
from tests.support.server import Server, wait_for

SMALL = ("-c", 512, "-t", 1, "--no-warmup")
THINK = "<|im_end|>\n<|im_start|>assistant\n<think>\n"
SCRIPT = {
    f"Hi{THINK}": "A greeting.\n</think>\n\nHello\u2028€ [b]<|im_end|>",
    f"Hi{THINK}\n</think>\n\n": "Yo<|im_end|>",
    f"[b]<|im_end|>\n<|im_start|>user\nAnd?{THINK}": "\n</think>\n\nAgain<|im_end|>",
    f"And?{THINK}": "\n</think>\n\nAnd what?<|im_end|>",
    f"Wipe{THINK}": "\n</think>\n\n\x1b[2Jgone<|im_end|>",
}


@pytest.fixture(scope="module")
def model(scripted_model):
    return scripted_model(SCRIPT)


@pytest.fixture(scope="module")
def server(model):
    with Server(model, "-c", 1024, "--api-key", "k", key="k") as server:
        yield server


@pytest.fixture
def remote(server):
    return ["chat", "--url", f"{server.url}/v1/", "--api-key", "k"]


def test_one_answer_goes_to_standard_output_and_its_reasoning_aside(model):
    done = slotwise("chat", "-m", model, *SMALL, "-p", "Hi")
    assert (done.returncode, done.stdout) == (0, "Hello\u2028€ [b]\n")
    assert done.stderr.strip() == "A greeting."


def test_a_model_that_cannot_start_says_why(model):
    assert "no template is called 'x'" in refusal("chat", "-m", model, "--chat-template", "x")


def test_lines_are_turns_until_they_are_cleared(remote):
    lines = ["Hi\r", "", "x" * 2000, "And?", "Hi", "/clear", "/help", "And?", "/bye", "Hi"]
    done = slotwise(*remote, stdin="\n".join(lines))
    hello = "Hello\u2028€ [b]"
    assert done.stdout.split("\n") == [hello, "Again", hello, "And what?", ""]
    assert "400: prompt is too long" in done.stderr
    assert "/clear starts over" in done.stderr
    assert done.returncode == 1


def test_piped_text_is_part_of_the_question(remote):
    assert slotwise(*remote, "-f", "-", stdin="And?").stdout == "And what?\n"
    assert "prompt is too long" in refusal(*remote, "-p", "Hi", stdin="x" * 2000)


def test_flags_travel_with_the_request_or_get_a_note(remote, tmp_path):
    (tmp_path / "question").write_text("Hi", encoding="utf-16")
    flags = ["-f", tmp_path / "question", "-rea", "off", "-n", 1, "-l", "7-inf", "-ngl", 9]
    done = slotwise(*remote, *flags)
    assert done.stdout == "Y\n"
    assert "--n-gpu-layers has no effect with --url" in done.stderr
    assert "cut off" in done.stderr


def test_a_grammar_travels_too(remote):
    assert slotwise(*remote, "-p", "Hi", "--grammar", 'root ::= "No"').stdout == "No\n"


def test_a_server_that_refuses_or_is_not_there(server):
    assert "401" in refusal("chat", "--url", server.url, "-p", "Hi")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"no reply from http://{address}" in refusal("chat", "--url", address, "-p", "Hi")


class Terminal:
    """The command on a pseudo-terminal, where Ctrl-C reaches its whole process group."""

    def __init__(self, *words):
        command = [sys.executable, "-m", "slotwise", *map(str, words)]
        self._keys, device = pty.openpty()
        attach = [(os.POSIX_SPAWN_OPEN, fd, os.ttyname(device), os.O_RDWR, 0) for fd in range(3)]
        env = {"TERM": "xterm", "LANG": "C.UTF-8"}
        # A shell's background job ignores SIGINT, and its children would inherit that.
        pid = os.posix_spawn(
            command[0], command, env, file_actions=attach, setsid=True, setsigdef=[signal.SIGINT]
        )
        self.process, self._device, self._shown = psutil.Process(pid), device, b""
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._keys, 4096):
                self._shown += data

    def type(self, keys, until):
        """What appears after the keys, once it has `until` in it."""
        start = len(self._shown)
        os.write(self._keys, keys.encode())
        wait_for(lambda: until.encode() in self._shown[start:])
        return self._shown[start:].decode(errors="replace")

    def close(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
            self.process.wait()
        os.close(self._device)
        os.close(self._keys)


def test_at_a_terminal(model):
    with contextlib.closing(Terminal("chat", "-m", model, *SMALL)) as terminal:
        terminal.type("", until="> ")
        assert "\x1b[2mA" in terminal.type("Hi\n", until="> ")  # dimmed
        terminal.type("\x03", until="> ")
        assert "Again" in terminal.type("And?\n", until="> ")  # the server outlived Ctrl-C
        assert "\ufffd[2Jgone" in terminal.type("Wipe\n", until="> ")
        children = terminal.process.children(recursive=True)
    assert children
    wait_for(lambda: not any(map(is_running, children)))


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
