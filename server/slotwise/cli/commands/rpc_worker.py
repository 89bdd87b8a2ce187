"""Lend this machine's devices to a server elsewhere, which names it with --rpc."""

import logging
import signal
import socket
from typing import Annotated

from pydantic import Field

from slotwise.backend import devices, rpc
from slotwise.cli import arguments
from slotwise.core.cores import physical_cores
from slotwise.core.errors import StartupError
from slotwise.core.settings.engine import Threads
from slotwise.core.settings.flag import FilePath, Listed, flag
from slotwise.core.settings.serving import Logs

log = logging.getLogger(__name__)


class Flags(Logs):
    """RPC worker"""

    # Not --host's and --port's variables: an image sets those to open the HTTP server to all.
    rpc_host: str = flag("127.0.0.1", "The IPv4 address to listen on.", "-H --host")
    rpc_port: Annotated[int, Field(ge=0, le=65535)] = flag(
        50052, "The port; 0 picks a free one.", "-p --port"
    )
    device: Listed[str] = flag(
        (), "Devices to lend; by default, the GPUs, or else the CPU.", "-dev -d"
    )
    threads: Threads = flag(None, "CPU threads; by default, one per core.", "-t")
    tensor_cache: FilePath | None = flag(
        None, "A folder to keep large tensors in, so that they are sent once."
    )


def run(words: list[str]) -> int:
    flags = arguments.read(Flags, words, "rpc-worker", prints=False)
    gpus, cpu = devices.accelerators(), devices.cpu()
    lent = devices.named(flags.device, [*gpus, cpu]) or devices.preferred(gpus) or [cpu]
    if flags.tensor_cache:
        try:
            flags.tensor_cache.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"cannot create {flags.tensor_cache}: {error.strerror}") from None
    endpoint = _endpoint(flags.rpc_host, flags.rpc_port)
    log.warning(
        "RPC has no authentication: whoever reaches %s can run code on this machine", endpoint
    )
    log.info("lending %s on %s", ", ".join(device.name for device in lent), endpoint)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for C to return
    handles = [device.handle for device in lent]
    rpc.serve(endpoint, handles, flags.threads or physical_cores(), flags.tensor_cache)
    raise StartupError(f"cannot listen on {endpoint}")


def _endpoint(host: str, port: int) -> str:
    """Tried here first: llama.cpp takes no host name, tells no free port and gives no reason."""
    if not host:
        raise StartupError("--rpc-host is empty; 0.0.0.0 stands for every address")
    try:
        with socket.create_server((host, port)) as trial:
            return "{}:{}".format(*trial.getsockname())
    except (OSError, TypeError) as error:
        raise StartupError(f"cannot listen on {host}:{port}: {error}") from None
