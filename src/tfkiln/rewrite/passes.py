"""The pass manager. A pass is any function that edits a module. Its name and docstring become a flag of `opt`."""

import functools
import gc
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TextIO, TypeAlias

from tfkiln.ir import Function, Module
from tfkiln.ir.verifier import verify
from tfkiln.locks import forks_held_off

Pass: TypeAlias = Callable[[Module], object]
FunctionPass: TypeAlias = Callable[[Function], object]


@dataclass
class Instruments:
    """What to do around each pass. `seconds` adds up by pass."""

    verify: bool = False
    dump_to: TextIO | None = None
    seconds: dict[str, float] = field(default_factory=dict)


def on_each_function(transform: FunctionPass) -> Pass:
    @functools.wraps(transform)
    def run(module: Module) -> None:
        for function in list(module.functions.values()):
            if function.region.blocks:
                transform(function)

    return run


def function_of(run: Callable[..., object]) -> Callable[..., object]:
    """The function that gives a pass its name and its documentation."""
    return run.func if isinstance(run, functools.partial) else run


def run_passes(module: Module, passes: Iterable[Pass], instruments: Instruments | None = None) -> None:
    instruments = instruments or Instruments()
    with collector_paused():
        for run in passes:
            name, start = function_of(run).__name__, time.perf_counter()
            run(module)
            instruments.seconds[name] = instruments.seconds.get(name, 0) + time.perf_counter() - start
            if instruments.dump_to:
                from tfkiln.ir.text import print_module

                print(
                    f"// ----- after {name} -----",
                    print_module(module, elide_above=16),
                    sep="\n",
                    file=instruments.dump_to,
                )
            if instruments.verify:
                verify(module)


@contextmanager
def collector_paused() -> Iterator[None]:
    """The IR is one large cycle that stays alive, so looking for garbage in it only costs time.

    A fork waits meanwhile. Its child would never collect again, and compiling imports modules, which takes locks.
    """
    with forks_held_off():
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()
