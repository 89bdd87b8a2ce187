"""Fetch the pinned clients into the user's cache, once. All that follows runs without a network."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

from slotwise.core.files import cache_home

FOLDER = cache_home() / "agents"
MACHINE = {"x86_64": "x64", "aarch64": "arm64"}.get(platform.machine(), "")
NPM = {
    FOLDER / "claude-2.1.358": "@anthropic-ai/claude-code@2.1.358",
    FOLDER / "codex-0.177.3": "@openai/codex@0.177.3",
    FOLDER / "opencode-1.19.5": f"opencode-linux-{MACHINE}@1.19.5",
}
CLAUDE, CODEX, OPENCODE = NPM
TOKENIZERS = "tokenizers==0.23.3"
PIP = {
    FOLDER / "benchmarks-3.0.0-0.4.0": "tool-eval-bench==3.0.0 llama-benchy==0.4.0 " + TOKENIZERS,
    FOLDER / "lm-eval-0.4.13": "lm-eval[api]==0.4.13 transformers==5.27.1 " + TOKENIZERS,
}
BENCHMARKS, LM_EVAL = PIP
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_GGUF, SMOL_TOKENIZER = FOLDER / "smol.gguf", FOLDER / "smol/tokenizer.json"


def once(folder: Path, *commands: list) -> None:
    if not (folder / ".done").exists():
        print(f"Installing {folder.name}.", file=sys.stderr)
        for command in commands:
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        (folder / ".done").touch()


def pip_install(venv: Path, packages: str) -> None:
    pip = [venv / "bin/pip", "install", "-q", "--no-compile", *packages.split()]
    once(venv, [sys.executable, "-m", "venv", venv], pip)


def main() -> None:
    from slotwise.core.settings import Settings
    from slotwise.models import locate

    missing = [tool for tool in ("npm", "git", "unshare", "ip") if not shutil.which(tool)]
    if missing or sys.platform != "linux":
        sys.exit(f"The agent tests need Linux, with: {', '.join(missing)}")
    for folder, package in NPM.items():
        quiet = ("--ignore-scripts", "--no-audit", "--no-fund")
        once(folder, ["npm", "install", *quiet, "--prefix", folder, package])
    for folder, packages in PIP.items():
        pip_install(folder, packages)
    for name in "tokenizer.json", "tokenizer_config.json":
        hf_hub_download(SMOL, name, local_dir=SMOL_TOKENIZER.parent)
    SMOL_GGUF.unlink(missing_ok=True)
    SMOL_GGUF.symlink_to(locate(Settings(hf_repo=SMOL)))


if __name__ == "__main__":
    main()
