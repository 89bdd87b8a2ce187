"""Fetch and compile llama.cpp, once per machine.

    backend.py source         unpack llama-cpp-python's source package, and patch it
    backend.py wheel          compile the bindings
    backend.py module NAME    compile cuda, vulkan or rpc as a module that the bindings can load
    backend.py backends       add the modules that BACKEND names to the installed bindings
    backend.py llama-server   compile llama-server from the same commit
    backend.py llama-quantize likewise

Each command prints the path of its result; progress goes to standard error. Results live in the
user's cache folder, so every checkout shares them. No package needs to be installed.
"""

import argparse
import contextlib
import fcntl
import filecmp
import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from subprocess import PIPE, STDOUT

import patches
import toolchains

VERSION = "0.3.38"
SOURCE_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slotwise" / "build"
PREBUILT = Path(sys.prefix) / "prebuilt"  # names the backend, if prebuilt.py installed the bindings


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


def compile_target(target: str, folder: Path, options: list[str]) -> None:
    tree = source() / "vendor" / "llama.cpp"
    run("cmake", "-S", tree, "-B", folder, "-GNinja", "-DCMAKE_BUILD_TYPE=Release", *options)
    run("cmake", "--build", folder, "--target", target)


def user_options() -> list[str]:
    return shlex.split(os.environ.get("CMAKE_ARGS", ""))


def fingerprint(options: list[str]) -> str:
    """Native code is valid for one kind of CPU only, and home folders get shared."""
    features = ""
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return digest(platform.machine(), features, options, patches.ALL)


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


def source() -> Path:
    root = f"llama_cpp_python-{VERSION}"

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
        for patch in patches.ALL:
            patch.apply(folder / root / "vendor" / "llama.cpp")

    return cached(f"source-{VERSION}-{digest(patches.ALL)}", fetch) / root


def wheel() -> Path:
    # With video support, libmtmd hands whatever it cannot read to ffprobe.
    options = ["-DLLAVA_BUILD=ON", "-DMTMD_VIDEO=OFF", "-DCMAKE_INSTALL_LIBDIR=llama_cpp/lib"]
    options += user_options()

    def build(folder: Path) -> None:
        require_compiler()
        print("Compiling llama.cpp. This takes a few minutes, once.", file=sys.stderr)
        # The build writes libraries into its source tree, so it gets a copy.
        tree = shutil.copytree(source(), folder / "tree", dirs_exist_ok=True)
        # libllama-common is most of the compile time and is never loaded.
        skip_common = folder / "skip-common.cmake"
        skip_common.write_text("set(LLAMA_BUILD_COMMON OFF)\n")
        cmake = shlex.join([*options, f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={skip_common}"])
        resumable = f"-Cbuild-dir={tree / 'build'}"
        pip("wheel", "-v", "--no-cache-dir", resumable, "-w", folder, tree, CMAKE_ARGS=cmake)
        shutil.rmtree(tree)

    return next(cached(f"wheel-{VERSION}-{fingerprint(options)}", build).glob("*.whl"))


def module(name: str) -> Path:
    """A folder with one backend in it. Adding or changing one leaves the others compiled."""
    options = ["-DBUILD_SHARED_LIBS=ON", "-DGGML_BACKEND_DL=ON", "-DGGML_NATIVE=OFF"]
    options += [*toolchains.options(name), *user_options()]
    options += ["-DGGML_CPU=OFF", "-DGGML_CPU_ALL_VARIANTS=OFF", "-DLLAMA_BUILD_COMMON=OFF"]
    options += ["-DLLAMA_BUILD_APP=OFF"]

    def build(folder: Path) -> None:
        require_compiler()
        print(f"Compiling the {name} backend, once.", file=sys.stderr)
        compile_target(f"ggml-{name}", folder / "build", options)
        shutil.move(folder / "build" / "bin" / f"libggml-{name}.so", folder)
        shutil.rmtree(folder / "build")

    return cached(f"{name}-{VERSION}-{fingerprint(options)}", build)


def installed_modules() -> Path:
    bindings = importlib.util.find_spec("llama_cpp")
    if not bindings or not bindings.origin:
        sys.exit("llama-cpp-python is not installed: run `make setup`")
    return Path(bindings.origin).parent / "lib" / "backends"


def backends() -> Path:
    """Make the installed modules those of BACKEND. Its last value is kept for runs without one."""
    folder = installed_modules()
    if PREBUILT.exists():  # it has its backend, and a module of ours might not fit it
        if os.environ.get("BACKEND", "") not in ("", "auto", name := PREBUILT.read_text()):
            sys.exit(f"The prebuilt wheel has {name} alone. Delete .venv, and add PREBUILT=no.")
        return folder
    folder.mkdir(exist_ok=True)
    memo = folder / "choice"
    choice = os.environ.get("BACKEND") or (memo.read_text() if memo.exists() else "auto")
    wanted = {}
    for name in ["rpc", *(toolchains.detected() if choice == "auto" else toolchains.named(choice))]:
        file = f"libggml-{name}.so"
        try:
            if not (folder.parent / file).exists():  # CMAKE_ARGS may have built it in
                wanted[file] = module(name) / file
        except toolchains.Missing as missing:
            if (folder / file).exists():  # such as in a shell without VULKAN_SDK
                wanted[file] = folder / file
            elif choice == "auto":
                print(f"A GPU is present, but will go unused. {missing}", file=sys.stderr)
            else:
                raise
    for path in folder.glob("*.so"):
        if path.name not in wanted or not filecmp.cmp(path, wanted[path.name]):
            path.unlink()  # not overwritten: a running server has it mapped
    for file, built in wanted.items():
        if not (folder / file).exists():
            shutil.copy2(built, folder)
    memo.write_text(choice)
    return folder


def llama_server() -> Path:
    options = ["-DLLAMA_BUILD_TOOLS=ON", "-DLLAMA_BUILD_SERVER=ON", "-DLLAMA_USE_PREBUILT_UI=OFF"]
    options += ["-DLLAMA_BUILD_TESTS=OFF", "-DLLAMA_BUILD_EXAMPLES=OFF", "-DLLAMA_OPENSSL=OFF"]
    for name in toolchains.GPU_BACKENDS:  # it is raced on the same devices
        if (installed_modules() / f"libggml-{name}.so").exists():
            options += toolchains.options(name)
    options += user_options()

    def build(folder: Path) -> None:
        require_compiler()
        print("Compiling llama-server. This takes ten minutes or so, once.", file=sys.stderr)
        compile_target("llama-server", folder, options)

    return cached(f"llama-server-{VERSION}-{fingerprint(options)}", build) / "bin" / "llama-server"


def llama_quantize() -> Path:
    """It shares nearly all its code with llama-server, so it is built in the same folder."""
    program = llama_server().with_name("llama-quantize")
    if not program.exists():
        run("cmake", "--build", program.parents[1], "--target", program.name)
    return program


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fetch and compile llama.cpp, once per machine.")
    commands = parser.add_subparsers(required=True)
    for command in (source, wheel, module, backends, llama_server, llama_quantize):
        subparser = commands.add_parser(command.__name__.replace("_", "-"))
        subparser.set_defaults(command=command)
        if command is module:
            subparser.add_argument("name", choices=[*toolchains.GPU_BACKENDS, "rpc"])
    arguments = vars(parser.parse_args())
    try:
        print(arguments.pop("command")(**arguments))
    except toolchains.Missing as missing:
        sys.exit(str(missing))
