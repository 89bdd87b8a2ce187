"""Fetch the libraries of the web UI into its static/vendor folder, which git ignores.

This is hatchling's build hook, so every wheel and editable install has them. It also runs as a
script. package.json names the npm packages, and deno.lock holds their checksums. Deno is the npm
client because it comes as a wheel: nobody has to install Node. No package's code is run.
"""

import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).parent
VENDOR = HERE.parents[1] / "server" / "slotwise" / "web" / "static" / "vendor"
PINS = [HERE / "package.json", HERE / "deno.lock"]
FILES = {
    "@highlightjs/cdn-assets": ["es/highlight.min.js"],
    "@mdit/plugin-tex": ["dist/index.js"],
    "dompurify": ["dist/purify.es.mjs"],
    "idb": ["build/index.js"],
    "markdown-it": ["dist/browser/markdown-it.esm.min.mjs"],
    "swagger-ui-dist": [
        "swagger-ui-bundle.js",
        "swagger-ui.css",
        "swagger-ui-bundle.js.LICENSE.txt",
        "NOTICE",
    ],
    "temml": ["dist/temml.mjs", "dist/Temml-Local.css", "dist/Temml.woff2"],
}


def fetch() -> None:
    recipe = b"".join(path.read_bytes() for path in [*PINS, Path(__file__)])
    stamp = VENDOR / f".{hashlib.sha256(recipe).hexdigest()[:12]}"
    if stamp.exists():
        return
    with tempfile.TemporaryDirectory() as scratch:
        for pin in PINS:
            shutil.copy(pin, scratch)
        # The system's certificates too, for those behind a proxy of their own.
        env = {"DENO_TLS_CA_STORE": "system,mozilla", **os.environ}
        env |= {"DENO_DIR": f"{scratch}/cache", "DENO_NO_UPDATE_CHECK": "1"}
        # The package's own find_deno_bin() does not look in pip's isolated build environment.
        deno = next(file for file in importlib.metadata.files("deno") if file.name == "deno")
        install = [deno.locate(), "install", "--frozen", "--quiet"]
        if subprocess.run(install, cwd=scratch, env=env, check=False).returncode:
            raise SystemExit(
                "The web UI's libraries could not be fetched from the npm registry. "
                "NPM_CONFIG_REGISTRY or ~/.npmrc can name a mirror."
            )
        shutil.rmtree(VENDOR, ignore_errors=True)
        for package, names in FILES.items():
            folder = VENDOR / package.rpartition("/")[2]
            folder.mkdir(parents=True)
            for name in [*names, "LICENSE"]:
                shutil.copy(Path(scratch, "node_modules", package, name), folder)
    stamp.touch()


class FetchHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, object]) -> None:
        fetch()


if __name__ == "__main__":
    fetch()
