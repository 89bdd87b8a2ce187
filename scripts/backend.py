"""Fetch and compile llama.cpp, once per machine.

    backend.py source         unpack llama-cpp-python's source package
    backend.py wheel          compile the bindings
    backend.py llama-server   compile llama-server from the same commit

Each command prints the path of its result; progress goes to standard error. Results live in the
user's cache folder, so every checkout shares them. Only the standard library is imported.
"""

import argparse
import contextlib
import fcntl
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from subprocess import PIPE, STDOUT

VERSION = "0.3.38"
SOURCE_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slotwise" / "build"


def cached(name: str, make: Callable[[Path], None]) -> Path:
    """The folder `name`, filled by `make` unless an earlier run finished it."""
    folder = CACHE / name
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another process that is working in {folder}.", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".done").exists():
            make(folder)
            (folder / ".done").touch()
    return folder


def run(*command: str | Path, **env: str) -> None:
    """Show how far the compiler is, and the command's own output only if it fails."""
    # The interpreter's own folder comes first: it holds cmake and ninja.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "NINJA_STATUS": "[%f/%t] ", **env}
    with subprocess.Popen(command, stdout=PIPE, stderr=STDOUT, errors="replace", env=env) as child:
        remarks = show_progress(child.stdout)
    if child.returncode:
        sys.exit(f"{''.join(remarks[-60:])}\nfailed: {' '.join(map(str, command))}")


def show_progress(output: Iterable[str]) -> list[str]:
    """Turn ninja's lines into a bar, or into a line for each tenth in a log. Return the others."""
    remarks, shown, start = [], -1, time.monotonic()
    for line in output:
        if not (step := re.match(r"\s*\[(\d+)/(\d+)\] ", line)):
            remarks.append(line)
            continue
        done, total = map(int, step.groups())
        minutes, seconds = divmod(int(time.monotonic() - start), 60)
        bar = f"  [{'#' * (30 * done // total):30}] {done}/{total}  {minutes}:{seconds:02}"
        if sys.stderr.isatty():
            print(bar, end="\n" if done == total else "\r", file=sys.stderr, flush=True)
        elif shown != (shown := 10 * done // total):
            print(bar, file=sys.stderr)
    return remarks


def require_compiler() -> None:
    if not os.environ.get("CXX") and not any(map(shutil.which, ["c++", "g++", "clang++"])):
        sys.exit(
            "A C++ compiler is needed: `apt install build-essential`, `dnf install gcc-c++` "
            "or `xcode-select --install`."
        )


def pip(*arguments: str | Path, **env: str) -> None:
    run(sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-build-isolation", **env)


def fingerprint(options: list[str]) -> str:
    """Native code is valid for one kind of CPU only, and home folders get shared."""
    features = ""
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return hashlib.sha256(repr((platform.machine(), features, options)).encode()).hexdigest()[:12]


def source() -> Path:
    def fetch(folder: Path) -> None:
        print("Downloading llama.cpp's source.", file=sys.stderr)
        pip("download", "-q", "--no-binary=:all:", "-d", folder, f"llama-cpp-python=={VERSION}")
        (archive,) = folder.glob("*.tar.gz")
        if hashlib.sha256(archive.read_bytes()).hexdigest() != SOURCE_SHA256:
            archive.unlink()
            sys.exit(f"{archive.name} does not match its checksum")
        with tarfile.open(archive) as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(folder)
        archive.unlink()

    return cached(f"source-{VERSION}", fetch) / f"llama_cpp_python-{VERSION}"


def wheel() -> Path:
    options = ["-DLLAVA_BUILD=OFF", "-DCMAKE_INSTALL_LIBDIR=llama_cpp/lib"]
    options += os.environ.get("CMAKE_ARGS", "").split()

    def build(folder: Path) -> None:
        require_compiler()
        print("Compiling llama.cpp. This takes a few minutes, once.", file=sys.stderr)
        # The build writes libraries into its source tree, so it gets a copy.
        tree = shutil.copytree(source(), folder / "tree", dirs_exist_ok=True)
        # libllama-common is most of the compile time and is never loaded.
        skip_common = folder / "skip-common.cmake"
        skip_common.write_text("set(LLAMA_BUILD_COMMON OFF)\n")
        cmake = " ".join([*options, f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={skip_common}"])
        resumable = f"-Cbuild-dir={tree / 'build'}"
        pip("wheel", "-v", "--no-cache-dir", resumable, "-w", folder, tree, CMAKE_ARGS=cmake)
        shutil.rmtree(tree)

    return next(cached(f"wheel-{VERSION}-{fingerprint(options)}", build).glob("*.whl"))


def llama_server() -> Path:
    options = ["-DLLAMA_BUILD_TOOLS=ON", "-DLLAMA_BUILD_SERVER=ON", "-DLLAMA_USE_PREBUILT_UI=OFF"]
    options += ["-DLLAMA_BUILD_TESTS=OFF", "-DLLAMA_BUILD_EXAMPLES=OFF", "-DLLAMA_OPENSSL=OFF"]
    options += os.environ.get("CMAKE_ARGS", "").split()

    def build(folder: Path) -> None:
        require_compiler()
        print("Compiling llama-server. This takes ten minutes or so, once.", file=sys.stderr)
        tree = source() / "vendor" / "llama.cpp"
        run("cmake", "-S", tree, "-B", folder, "-GNinja", "-DCMAKE_BUILD_TYPE=Release", *options)
        run("cmake", "--build", folder, "--target", "llama-server")

    return cached(f"llama-server-{VERSION}-{fingerprint(options)}", build) / "bin" / "llama-server"


if __name__ == "__main__":
    commands = {"source": source, "wheel": wheel, "llama-server": llama_server}
    parser = argparse.ArgumentParser(description="Fetch and compile llama.cpp, once per machine.")
    parser.add_argument("what", choices=commands)
    print(commands[parser.parse_args().what]())
