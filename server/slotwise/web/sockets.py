"""The addresses to listen on. They are claimed before anything slow, so a busy port fails fast."""

import errno
import ipaddress
import socket
from pathlib import Path

from slotwise.core.errors import StartupError
from slotwise.core.settings import ServerSettings


def listen(settings: ServerSettings) -> list[socket.socket]:
    """Bind a socket for each host. Until the server starts, they refuse connections."""
    hosts = [host.strip().strip("[]") for host in settings.host.split(",") if host.strip()]
    if not hosts:
        raise StartupError("--host names no address")
    sockets: list[socket.socket] = []
    port = settings.port
    for host in hosts:
        local = host.endswith(".sock")
        try:
            if local:
                sockets.append(_bind_file(Path(host).expanduser()))
            else:
                sockets.append(_bind_port(host, port, settings, alone=len(hosts) == 1))
                port = sockets[-1].getsockname()[1]
        except (OSError, UnicodeError) as error:
            raise cannot_listen(host if local else f"{host}:{port}", error) from None
    return sockets


def cannot_listen(address: str, error: Exception) -> StartupError:
    if getattr(error, "errno", None) == errno.EADDRINUSE:
        return StartupError(f"{address} is already in use: stop that server, or choose a --port")
    return StartupError(f"cannot listen on {address}: {getattr(error, 'strerror', None) or error}")


def _bind_port(host: str, port: int, settings: ServerSettings, alone: bool) -> socket.socket:
    # Of a name's addresses, IPv4 first: that is where clients of "localhost" look.
    family, kind, protocol, _, address = min(
        socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    )
    sock = socket.socket(family, kind, protocol)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, settings.reuse_port)
    if family == socket.AF_INET6:
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, not alone)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # the kernel drops a client that reads nothing
        milliseconds = min(settings.timeout * 1000, 2**31 - 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    sock.bind(address)
    return sock


def _bind_file(path: Path) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as probe:
        if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
            path.unlink()  # left by a server that is gone
    sock = socket.socket(socket.AF_UNIX)
    sock.bind(str(path))
    return sock


def address(sock: socket.socket) -> str:
    if sock.family == socket.AF_UNIX:
        return str(sock.getsockname())
    host, port, *_ = sock.getsockname()
    return f"[{host}]:{port}" if sock.family == socket.AF_INET6 else f"{host}:{port}"


def is_local(sock: socket.socket) -> bool:
    return sock.family == socket.AF_UNIX or ipaddress.ip_address(sock.getsockname()[0]).is_loopback
