"""Both ends of llama.cpp's RPC backend, which lends a machine's devices to another."""

import functools
import socket
import threading
from collections.abc import Sequence
from ctypes import CFUNCTYPE, c_char_p, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from slotwise.backend import ggml, library
from slotwise.core.errors import StartupError

CONNECT_SECONDS = 10


@functools.cache
def connect(endpoint: str) -> None:
    """Add a worker's devices to this process."""
    add_server = _function("add_server", c_void_p, c_char_p)
    host, _, port = endpoint.rpartition(":")
    try:  # llama.cpp would wait for minutes, and then not say why it failed
        socket.create_connection((host, int(port)), CONNECT_SECONDS).close()
    except OSError as error:
        raise StartupError(
            f"cannot reach the RPC worker at {endpoint}: {error.strerror or error}; "
            "start `slotwise rpc-worker` there"
        ) from None
    answer: list[int | None] = []  # llama.cpp waits for it without a limit
    greeting = threading.Thread(
        target=lambda: answer.append(add_server(endpoint.encode())), daemon=True
    )
    with library.listening() as transcript:
        greeting.start()
        greeting.join(CONNECT_SECONDS)
    if not answer:
        raise StartupError(f"{endpoint} does not answer; an RPC worker takes one server at a time")
    if not answer[0]:
        raise StartupError(f"{endpoint} is not a usable RPC worker: {transcript.cause}")
    ggml.register(answer[0])


def serve(endpoint: str, handles: Sequence[int], threads: int, cache: Path | None) -> None:
    """Serve these devices. It returns only if it cannot listen, and runs no signal handler."""
    start = _function("start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p)
    devices = (c_void_p * len(handles))(*handles)
    start(endpoint.encode(), cache and bytes(cache), threads, len(handles), devices)


def _function(name: str, result: Any, *arguments: Any) -> Any:
    library.start()
    if not (backend := ggml.backend_by_name(b"RPC")):
        raise StartupError(
            "this build of llama.cpp has no RPC backend; run `make setup`, or reinstall "
            "llama-cpp-python with CMAKE_ARGS=-DGGML_RPC=ON"
        )
    address = ggml.backend_function(backend, f"ggml_backend_rpc_{name}".encode())
    return CFUNCTYPE(result, *arguments)(address)
