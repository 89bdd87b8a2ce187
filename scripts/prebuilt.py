"""The quick way to a GPU: a wheel from llama-cpp-python's makers, in place of a long compile.

It offers the wheel that suits this machine, installs it if it is wanted, and tries it with
`slotwise doctor`. Status 1 says "compile instead". PREBUILT=yes or no answers the offer.
"""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
import urllib.request

import backend
import toolchains

from slotwise.core.cards import Card, cards

INDEX = "https://abetlen.github.io/llama-cpp-python/whl"
# The CUDA releases that have wheels, best first, with the oldest card of each. 13.2's is left out:
# that compiler has miscompiled quantised kernels.
CUDA_WHEELS = {(13, 0): 75, (12, 5): 60, (12, 4): 60, (12, 3): 60, (12, 2): 60, (12, 1): 60}
NEWEST_KERNELS = 90  # later cards get code that their driver compiles


class Unsuited(Exception):
    """Why there is no wheel for this machine."""


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def variants(name: str, present: list[Card]) -> list[str]:
    """The index's folders with wheels that can run here, best first."""
    if name == "vulkan":
        if not _library("libvulkan.so.1"):
            raise Unsuited("it needs Vulkan's loader, libvulkan.so.1")
        return ["vulkan"]
    oldest = min(_architectures(present), default=0)
    usable = [
        f"cu{major}{minor}"
        for (major, minor), first in CUDA_WHEELS.items()
        if oldest >= first and _cuda_runtime(major) >= major * 1000 + minor * 10
    ]
    if not usable:
        raise Unsuited(
            "it needs CUDA's libraries, as from `apt install cuda-libraries-13-0` (before "
            "Turing: 12-9), and a card from Pascal on"
        )
    return usable


def find(usable: list[str]) -> str:
    """The page that lists a wheel of the pinned version for this kind of machine."""
    index = os.environ.get("PREBUILT_INDEX", INDEX).rstrip("/")
    wheel = rf"-{re.escape(backend.VERSION)}-[\w.-]*linux\w*_{platform.machine()}[\w.]*\.whl"
    problem = f"none is published of llama-cpp-python {backend.VERSION} for this machine"
    for page in (f"{index}/{variant}/llama-cpp-python/" for variant in usable):
        try:
            with urllib.request.urlopen(page, timeout=10) as response:
                if re.search(wheel, response.read().decode(errors="replace")):
                    return page
        except OSError as error:
            if getattr(error, "code", None) != 404:
                raise Unsuited(f"{index} cannot be reached ({error})") from None
    raise Unsuited(problem)


def offer(name: str, present: list[Card], page: str) -> str:
    losses = [
        "CPU code tuned to this machine, and slotwise's patches to it: layers or experts that "
        "stay on the CPU run slower",
        "the RPC backend, and a second GPU backend",
    ]
    if name == "cuda" and max(_architectures(present), default=0) > NEWEST_KERNELS:
        losses.append(
            "kernels made for this card, FP4's among them; its driver compiles older ones at the "
            "first start"
        )
    return (
        f"llama-cpp-python's makers publish a {name} build that saves the compile: {page}\n"
        "It gives up:" + "".join(f"\n  - {loss}" for loss in losses)
    )


def is_wanted(answer: str) -> bool:
    if not answer and sys.stdin.isatty():
        say("Use it? [Y/n]")
        answer = sys.stdin.readline().lower() or "no"
        return answer.strip() in ("", "y", "yes")
    if not answer:
        say("Compiling instead; to use it, stop this and add PREBUILT=yes.")
    return answer == "yes"


def install() -> bool:
    backend.PREBUILT.unlink(missing_ok=True)
    if (answer := os.environ.get("PREBUILT", "").lower()) not in ("", "yes", "no"):
        say(f"PREBUILT takes yes or no, not {answer}; asking instead.")
        answer = ""
    choice, present = os.environ.get("BACKEND") or "auto", cards()
    names = toolchains.detected() if choice == "auto" else toolchains.named(choice)
    if answer == "no" or not (answer or (names and present)):
        return False
    try:
        if len(names) != 1 or backend.user_options():
            raise Unsuited("it has exactly one GPU backend, and takes no CMAKE_ARGS")
        page = find(variants(names[0], present))
    except Unsuited as reason:
        say(f"No prebuilt wheel will do: {reason}. Compiling instead.")
        return False
    say(offer(names[0], present, page))
    if not is_wanted(answer):
        return False
    options = ["--force-reinstall", "--no-deps", "--only-binary=:all:", "--no-index", "-f", page]
    if _run("pip", "install", "-q", *options, f"llama-cpp-python=={backend.VERSION}"):
        say("The wheel could not be installed. Compiling instead.")
        return False
    shutil.rmtree(backend.installed_modules(), ignore_errors=True)  # they belong to another build
    if _run("slotwise", "doctor"):
        say("The prebuilt wheel did not pass `slotwise doctor`. Compiling instead.")
        return False
    backend.PREBUILT.write_text(names[0])
    return True


def _run(*module: str) -> int:
    return subprocess.run([sys.executable, "-m", *module], stdout=sys.stderr).returncode


def _architectures(present: list[Card]) -> list[int]:
    return [int(card.architecture) for card in present if card.architecture.isdigit()]


def _library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


def _cuda_runtime(major: int) -> int:
    """Its version as CUDA counts, such as 12040, or 0. The wheels do not bring their own."""
    version = ctypes.c_int()
    if _library(f"libcublas.so.{major}") and (runtime := _library(f"libcudart.so.{major}")):
        runtime.cudaRuntimeGetVersion(ctypes.byref(version))
    return version.value


if __name__ == "__main__":
    sys.exit(not install())
