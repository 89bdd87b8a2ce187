"""Subcommands. A module here is one, found by its name: `rpc_worker.py` is `slotwise rpc-worker`.

It has a docstring of one line, which goes into --help, and `run(words: list[str]) -> int`. It gets
its flags from `cli.arguments.read`, and reports failure by raising StartupError.
"""

import importlib
import pkgutil
from types import ModuleType


def names() -> list[str]:
    return [module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__)]


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
