"""Adds to an export's blockers the ways round them that do not depend on the op."""

import tempfile
from dataclasses import replace
from pathlib import Path

from tfkiln import driver
from tfkiln.backends.target import Exporter
from tfkiln.errors import BlockedError, Error
from tfkiln.importers.shapes import name_sizes
from tfkiln.ir import Module, Stage
from tfkiln.ir.cloning import clone_module
from tfkiln.program import Program
from tfkiln.settings import Settings

_TRIAL_SIZE = 32


def with_hints(error: BlockedError, program: Program, exporter: Exporter, settings: Settings) -> BlockedError:
    module, blockers = program.module(), error.blockers
    shapes = {} if settings.changes_core else _pinned_shapes(module)  # Samples and bounds are for the open sizes.
    if shapes and (left := _blocked_layers(program, exporter, shapes, error.goal)) is not None:
        flags = " ".join(f"--shape {name}={','.join(map(str, shape))}" for name, shape in shapes.items())
        hint = f"Fixed input shapes remove this, as with {flags}."
        blockers = [
            each if each.layer in left else replace(each, remedy=f"{hint} {each.remedy}".strip()) for each in blockers
        ]
    keys = [*module.signatures, *module.refused]
    hints = [f"Or keep one signature with --signature: {', '.join(keys)}."] if len(keys) > 1 else []
    return BlockedError(error.goal, blockers, *hints)


def _pinned_shapes(module: Module) -> dict[str, list[int]]:
    """For each input that has open sizes, a shape to try: a batch of 1, and 32 for any other size."""
    shapes = {}
    for signature in module.signatures.values() if module.stage is Stage.IMPORTED else ():
        for name, argument in zip(signature.inputs, module.functions[signature.function].arguments, strict=False):
            if (dims := argument.type.dims) and not argument.type.is_static:
                trial = (1, *[_TRIAL_SIZE] * (len(dims) - 1))
                shapes[name] = [dim if isinstance(dim, int) else size for dim, size in zip(dims, trial, strict=True)]
    return shapes


def _blocked_layers(program: Program, exporter: Exporter, shapes: dict[str, list[int]], goal: str) -> set[str] | None:
    """With these shapes. None if the model does not take them, or is then kept from another goal."""
    try:
        pinned = clone_module(program.module())
        name_sizes(pinned, shapes)
        with tempfile.TemporaryDirectory() as scratch:
            driver.convert(Program(program.source, module=pinned), exporter, Settings(), Path(scratch, "trial"))
    except BlockedError as error:
        return {blocker.layer for blocker in error.blockers} if error.goal == goal else None
    except Error:
        return None
    return set()
