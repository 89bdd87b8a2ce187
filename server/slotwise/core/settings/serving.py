"""Where the server listens, whom it lets in, and what it logs."""

import logging
import re
from typing import Annotated

from pydantic import AfterValidator, Field

from slotwise.core import logs
from slotwise.core.errors import StartupError
from slotwise.core.files import read_text
from slotwise.core.settings.flag import ApiKeys, Count, FilePath, Listed, Positive, Section, flag

log = logging.getLogger(__name__)


class Http(Section):
    """HTTP"""

    host: str = flag(
        "127.0.0.1", "Addresses to listen on, between commas, or a path that ends in .sock."
    )
    port: Annotated[int, Field(ge=0, le=65535)] = flag(8080, "The port; 0 picks a free one.")
    reuse_port: bool = flag(False, "Let other servers listen on the same port.")
    api_prefix: Annotated[str, Field(pattern=r"^[^\s{}?#%]*$")] = flag(
        "", "A path to put before every route, such as /llm."
    )
    ui: bool = flag(True, "Serve the web UI at /.", "--webui", off="--no-webui")
    slots: bool = flag(True, "Serve /slots.", env="LLAMA_ARG_ENDPOINT_SLOTS")
    metrics: bool = flag(True, "Serve /metrics.", env="LLAMA_ARG_ENDPOINT_METRICS")
    timeout: Positive = flag(
        3600, "Seconds before a client that neither sends nor reads is dropped.", "-to"
    )
    sse_ping_interval: float = flag(
        5, "Seconds of silence before a stream sends a keep-alive; -1 is never."
    )
    shutdown_grace: Annotated[float, Field(ge=0)] = flag(
        20, "Seconds that replies get to finish at exit."
    )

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

    api_key: ApiKeys = flag((), "Keys that clients must send.", env="LLAMA_API_KEY", repeat=True)
    api_key_file: FilePath | None = flag(
        None, "A file with a key on each line; # starts a comment line."
    )
    ssl_key_file: FilePath | None = flag(None, "A PEM private key, to serve HTTPS.")
    ssl_cert_file: FilePath | None = flag(None, "The PEM certificate for that key.")
    cors_origins: Listed[Annotated[str, AfterValidator(_origin)]] = flag(
        (), "Websites that may call the server from a browser, or *.", repeat=True
    )
    cors_methods: str = flag("GET, POST, DELETE, OPTIONS", "The methods they may use.")
    cors_headers: str = flag("*", "The headers they may send.")
    cors_credentials: bool = flag(True, "Let them send credentials.")

    def api_keys(self) -> tuple[str, ...]:
        """The keys from the flag and the file. A file without any must not open the server."""
        if self.api_key_file is None:
            return self.api_key
        keys = []
        for number, line in enumerate(read_text(self.api_key_file).split("\n"), 1):
            if line.strip() and not line.lstrip().startswith("#"):
                keys += _keys_in(line.strip(), f"{self.api_key_file}, line {number}")
        if not keys:
            raise StartupError(f"{self.api_key_file} holds no key")
        return (*self.api_key, *keys)


def _keys_in(line: str, where: str) -> list[str]:
    """Keys may be quoted and listed. A bare comma may be a key's own, and must not weaken it."""
    items = re.split(r""",\s+|(?<=["']),""", line)
    keys = [re.sub(r"""^(["'])(.+)\1$""", r"\2", item) for item in items if item]
    if not all(key.isascii() and key.isprintable() and " " not in key for key in keys):
        raise StartupError(f"{where}: a key is one word of ASCII characters")
    if any("," in key for key in keys):
        log.warning("%s is one key, commas and all; give each key a line of its own", where)
    return keys


class Models(Section):
    """Several models"""

    models_dir: FilePath | None = flag(
        None, "Serve each GGUF file and each subfolder of this folder as a model."
    )
    models_preset: FilePath | None = flag(
        None, "Serve the models of this INI or TOML file, which has a section of flags for each."
    )
    models_max: Count = flag(4, "The most models in memory at once; 0 is no limit.")
    models_autoload: bool = flag(True, "Load a model when a request names it.")

    @property
    def is_router(self) -> bool:
        return bool(self.models_dir or self.models_preset)


class Logs(Section):
    """Logs"""

    verbose: bool = flag(False, "Log everything, llama.cpp too.", "-v --log-verbose")
    log_jsonl: bool = flag(False, "Log one JSON object on each line.")
    log_file: FilePath | None = flag(None, "Write the log to this file as well.")
    log_disable: bool = flag(False, "Log nothing but errors.")

    def start_logging(self, *, spare_stdout: bool = False) -> None:
        logs.configure(
            jsonl=self.log_jsonl,
            verbose=self.verbose,
            quiet=self.log_disable,
            file=self.log_file,
            spare_stdout=spare_stdout,
        )
