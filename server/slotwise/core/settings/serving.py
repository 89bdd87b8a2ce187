"""Where the server listens, whom it lets in, and what it logs."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from slotwise.core import logs
from slotwise.core.errors import StartupError
from slotwise.core.files import read_text
from slotwise.core.settings.flag import FilePath, Flag, Listed, Positive, Section


class Http(Section):
    """HTTP"""

    host: Annotated[
        str, Flag("Addresses to listen on, between commas, or a path that ends in .sock.")
    ] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535), Flag("The port; 0 picks a free one.")] = 8080
    reuse_port: Annotated[bool, Flag("Let other servers listen on the same port.")] = False
    api_prefix: Annotated[
        str,
        Field(pattern=r"^[^\s{}?#%]*$"),
        Flag("A path to put before every route, such as /llm."),
    ] = ""
    ui: Annotated[bool, Flag("Serve the page at /.", "--webui", off="--no-webui")] = True
    slots: Annotated[bool, Flag("Serve /slots.", env="LLAMA_ARG_ENDPOINT_SLOTS")] = True
    metrics: Annotated[bool, Flag("Serve /metrics.", env="LLAMA_ARG_ENDPOINT_METRICS")] = True
    timeout: Annotated[
        Positive, Flag("Seconds before a client that neither sends nor reads is dropped.", "-to")
    ] = 3600
    sse_ping_interval: Annotated[
        float, Flag("Seconds of silence before a stream sends a keep-alive; -1 is never.")
    ] = 5
    shutdown_grace: Annotated[
        float, Field(ge=0), Flag("Seconds that replies get to finish at exit.")
    ] = 20

    @property
    def path_prefix(self) -> str:
        """--api-prefix with a slash before it and none after it."""
        return f"/{self.api_prefix.strip('/')}".rstrip("/")


def _origin(text: str) -> str:
    """Anything else would match no request. `localhost` admits no other name as Host."""
    if not re.fullmatch(r"\*|localhost|[\w+.-]+://[^/*\s]+/?", text):
        raise ValueError("expected * or an origin as browsers send it, like http://localhost:3000")
    return text


class Access(Section):
    """Access"""

    api_key: Annotated[
        Listed[str],
        Field(repr=False),
        Flag("Keys that clients must send.", env="LLAMA_API_KEY", repeat=True),
    ] = ()
    api_key_file: Annotated[
        FilePath | None, Flag("A file with a key on each line; # starts a comment line.")
    ] = None
    ssl_key_file: Annotated[FilePath | None, Flag("A PEM private key, to serve HTTPS.")] = None
    ssl_cert_file: Annotated[FilePath | None, Flag("The PEM certificate for that key.")] = None
    cors_origins: Annotated[
        Listed[Annotated[str, AfterValidator(_origin)]],
        Flag("Websites that may call the server from a browser, or *.", repeat=True),
    ] = ()
    cors_methods: Annotated[str, Flag("The methods they may use.")] = "GET, POST, DELETE, OPTIONS"
    cors_headers: Annotated[str, Flag("The headers they may send.")] = "*"
    cors_credentials: Annotated[bool, Flag("Let them send credentials.")] = True

    def api_keys(self) -> tuple[str, ...]:
        """The keys from the flag and the file. A file without any must not open the server."""
        if self.api_key_file is None:
            return self.api_key
        keys = []
        for number, line in enumerate(read_text(self.api_key_file).split("\n"), 1):
            key = line.strip()
            if not key or key.startswith("#"):
                continue
            if not (key.isascii() and key.isprintable()) or " " in key:
                raise StartupError(
                    f"{self.api_key_file}, line {number}: a key is one word of ASCII characters"
                )
            keys.append(key)
        if not keys:
            raise StartupError(f"{self.api_key_file} holds no key")
        return (*self.api_key, *keys)


class Logs(Section):
    """Logs"""

    verbose: Annotated[bool, Flag("Log everything, llama.cpp too.", "-v --log-verbose")] = False
    log_jsonl: Annotated[bool, Flag("Log one JSON object on each line.")] = False
    log_file: Annotated[FilePath | None, Flag("Write the log to this file as well.")] = None
    log_disable: Annotated[bool, Flag("Log nothing but errors.")] = False

    def start_logging(self, *, spare_stdout: bool = False) -> None:
        logs.configure(
            jsonl=self.log_jsonl,
            verbose=self.verbose,
            quiet=self.log_disable,
            file=self.log_file,
            spare_stdout=spare_stdout,
        )
