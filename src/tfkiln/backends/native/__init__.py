"""Generates C, to run in this process or to ship as a library.

stages.py takes core through tuned/ (hand-written kernels) and lowering/ (loop nests and memory). codegen/ writes the C,
which calls kernels/ and support/. Each name below is imported when it is first used, so that a process that finds its
model in the cache never loads the compiler.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfkiln.backends.native.compiler import compile_function, profile_function
    from tfkiln.backends.native.export.writer import write_library
    from tfkiln.backends.native.footprint import arena_bytes, workspace_bytes
    from tfkiln.backends.native.toolchain import NO_COMPILER, find_compiler

__all__ = [
    "NO_COMPILER",
    "arena_bytes",
    "compile_function",
    "find_compiler",
    "profile_function",
    "workspace_bytes",
    "write_library",
]

_HOMES = {
    "NO_COMPILER": "toolchain",
    "arena_bytes": "footprint",
    "compile_function": "compiler",
    "find_compiler": "toolchain",
    "profile_function": "compiler",
    "workspace_bytes": "footprint",
    "write_library": "export.writer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
