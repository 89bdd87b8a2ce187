"""The bytes that an image's source stands for: base64, a file under --media-path, or a URL.

A client must not reach through the server what it could not reach itself. So a file lies in one
folder, and a host has public addresses only. The connection goes to an address that was checked,
since a second look-up could give another.
"""

import asyncio
import base64
import binascii
import functools
import ipaddress
import socket
import ssl
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

import httpx

from slotwise.core.pixels import BadImage
from slotwise.protocols import limits

_MOST_REDIRECTS = 5
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def is_remote(source: str) -> bool:
    return source[:8].lower().startswith(("http://", "https://"))


def read(source: str, folder: Path | None) -> bytes:
    """For any source that is not remote. It blocks."""
    if not source:
        raise BadImage("give the image as a URL or as base64; this server stores no files")
    if source[:7].lower() == "file://":
        data = _read_file(unquote(source[7:]), folder)
    else:
        data = _decode(source)
    if len(data) > limits.IMAGE_BYTES:
        raise BadImage(f"an image may have {limits.IMAGE_BYTES >> 20} MiB")
    return data


async def fetch(source: str, allow_private: bool) -> bytes:
    try:
        async with asyncio.timeout(limits.FETCH_SECONDS):
            return await _follow(httpx.URL(source), allow_private)
    except TimeoutError:
        raise BadImage(f"it did not arrive within {limits.FETCH_SECONDS} seconds") from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError, OverflowError) as error:
        raise BadImage(f"it cannot be fetched: {str(error) or type(error).__name__}") from None


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        if inner := address.ipv4_mapped or address.sixtofour:
            return is_public(str(inner))
        if address in _NAT64:
            return is_public(str(ipaddress.IPv4Address(address.packed[-4:])))
        if address.is_site_local:
            return False
    elif address.packed.startswith(b"\xc0\0\0"):  # 192.0.0.0/24, which older Pythons call global
        return False
    return address.is_global and not (address.is_multicast or address.is_reserved)


async def resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(address[0]) for *_, address in found]


def _decode(source: str) -> bytes:
    """Line breaks, missing padding, percent signs and the URL-safe alphabet all occur."""
    if source[:5].lower() == "data:":
        header, _, source = source.partition(",")
        if not header.lower().endswith("base64"):
            raise BadImage("a data URL must be base64")
    elif "." in source:
        raise BadImage("it is neither a URL nor base64; write a file as file://NAME")
    try:
        return base64.urlsafe_b64decode(unquote_to_bytes(source) + b"==")
    except binascii.Error:
        raise BadImage("it is neither a URL nor valid base64") from None


def _read_file(name: str, folder: Path | None) -> bytes:
    if folder is None:
        raise BadImage("file:// URLs need a server that was started with --media-path")
    try:
        path = (folder / name).resolve()
        if path.is_relative_to(folder.resolve()) and path.is_file():
            with path.open("rb") as file:
                return file.read(limits.IMAGE_BYTES + 1)
    except (OSError, RuntimeError, ValueError):  # no access, a loop of links, or a null byte
        pass
    raise BadImage("there is no such file to read under --media-path")


async def _follow(url: httpx.URL, allow_private: bool) -> bytes:
    for _ in range(1 + _MOST_REDIRECTS):
        if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
            raise BadImage("it does not lead to an http or https URL")
        host = url.raw_host.decode()
        addresses = await resolve(host)
        if not allow_private and not all(map(is_public, addresses)):
            raise BadImage(f"{host} is not a public address; see --media-allow-private-urls")
        found = await _get_from_any(url, addresses)
        if isinstance(found, bytes):
            return found
        url = url.join(found)
    raise BadImage(f"it redirects more than {_MOST_REDIRECTS} times")


async def _get_from_any(url: httpx.URL, addresses: list[str]) -> bytes | str:
    """A host need not listen on all its addresses, as with localhost and ::1."""
    for address in addresses[:-1]:
        with suppress(httpx.ConnectError):
            return await _get(url, address)
    return await _get(url, addresses[-1])


async def _get(url: httpx.URL, address: str) -> bytes | str:
    """The body, or where a redirect leads. It comes uncompressed, so its size is what counts."""
    headers = {"host": url.netloc.decode(), "accept-encoding": "identity", "user-agent": "slotwise"}
    pinned, names = url.copy_with(host=address), {"sni_hostname": url.raw_host.decode()}
    async with (
        httpx.AsyncClient(verify=_tls(), trust_env=False, timeout=None) as client,
        client.stream("GET", pinned, headers=headers, extensions=names) as response,
    ):
        if response.has_redirect_location:
            return response.headers["location"]
        if not response.is_success:
            raise BadImage(f"its server answered {response.status_code}")
        body = bytearray()
        async for chunk in response.aiter_raw():
            body += chunk
            if len(body) > limits.FETCH_BYTES:
                raise BadImage(f"an image from a URL may have {limits.FETCH_BYTES >> 20} MiB")
        return bytes(body)


@functools.cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()
