"""Compiles the C that a model is likely to need on spare CPUs, while Python is still lowering the model."""

import re

from tfkiln.backends.native.executable import load_bridge
from tfkiln.backends.native.toolchain import Toolchain, find_compiler
from tfkiln.backends.processor import usable_cpus
from tfkiln.ir import Module

_PRODUCTS = re.compile(r"MatMul|Conv[123]D|Einsum|matmul|conv$")

# The slowest to compile come first.
_FOR_PRODUCTS = ("panel.c", "weights.c", "dense.c")
_FOR_EVERY_MODEL = ("threads.c", "context.c")


def start_compiling_for(module: Module) -> None:
    """A wrong guess costs a second of a spare CPU, once, since the objects are cached."""
    if usable_cpus() > 1 and find_compiler():
        has_products = any(map(_PRODUCTS.search, {op.kind for op in module.walk()}))
        Toolchain().start_compiling([*(_FOR_PRODUCTS if has_products else ()), *_FOR_EVERY_MODEL], then=load_bridge)
