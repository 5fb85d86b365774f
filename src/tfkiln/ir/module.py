"""Functions, and the module that holds a model: its symbol table, signatures and variables."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from pathlib import Path
from typing import Any

import numpy as np

from tfkiln.errors import Error
from tfkiln.ir.dims import Symbolic, symbol
from tfkiln.ir.dtypes import STRING, Array
from tfkiln.ir.graph import Block, Op, Region, Value
from tfkiln.ir.types import TensorType

RANDOM_STATE = "tfkiln/random_state/"
"""The prefix of the variables that hold the state of seeded random ops. No TensorFlow file has such variables."""


@dataclass(eq=False)
class Function:
    """Its body ends in `func.return`. In core, its arguments bind the symbols that are bare dimensions of them."""

    name: str
    region: Region
    attrs: dict[str, Any] = field(default_factory=dict)
    symbols_made: int = 0

    @property
    def body(self) -> Block:
        return self.region.block

    @property
    def arguments(self) -> list[Value]:
        return self.body.arguments

    @property
    def results(self) -> tuple[Value, ...]:
        return self.body.yielded

    def walk(self) -> Iterator[Op]:
        for block in self.region.blocks:
            yield from block.walk()

    def fresh_symbol(self) -> Symbolic:
        """A size of its own. The leading underscore keeps it apart from the names that users give."""
        self.symbols_made += 1
        return symbol(f"_{self.symbols_made}")


@dataclass(frozen=True)
class Signature:
    """An entry point. Its function takes `inputs`, then the variables in `reads`, and gives `outputs`, then `writes`.

    `reads` and `writes` are empty until variables are promoted. An input in `defaults` need not be fed.
    """

    function: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    defaults: dict[str, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Variable:
    """What a `tf.VarHandleOp` whose `shared_name` is `name` stands for. `load` is None if no value was saved."""

    name: str
    type: TensorType
    load: Callable[[], Array] | None = None
    checkpoint_key: str = ""

    def holding(self, value: Array) -> Variable:
        return replace(self, load=lambda: value)

    def saved_or_zeros(self) -> Array:
        """Without a saved value, an open size is taken as 0 and an unknown rank as a scalar."""
        if self.load:
            return self.load()
        shape = [dim if isinstance(dim, int) else 0 for dim in self.type.dims or ()]
        return np.full(shape, b"" if self.type.dtype == STRING else 0, self.type.dtype.numpy)


class Stage(IntEnum):
    """How far a module has come."""

    IMPORTED = auto()
    """`tf.*` ops, as the model has them."""
    PREPARED = auto()
    """`tf.*` ops in flat functions, with variables frozen or promoted to arguments and results."""
    CORE = auto()
    OPTIMISED = auto()
    """Core that must not be optimised again, since that could undo its quantisation or its order."""


@dataclass(eq=False)
class Module:
    """`initializer` runs once before any signature. `refused` holds the signatures that could not get this far."""

    functions: dict[str, Function] = field(default_factory=dict)
    signatures: dict[str, Signature] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    initializer: Signature | None = None
    refused: dict[str, Error] = field(default_factory=dict)
    assets: list[Path] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    stage: Stage = Stage.IMPORTED
    attachments: object = None
    """What the model's file holds beside the computation, which an export to the same format keeps."""

    def add(self, function: Function) -> Function:
        """Add `function`, renaming it if its name is taken."""
        stem, count = function.name, 0
        while function.name in self.functions:
            function.name, count = f"{stem}_{count}", count + 1
        self.functions[function.name] = function
        return function

    def mutable_variables(self) -> dict[str, Variable]:
        """Those that an entry point takes or gives, once variables are promoted."""
        names = {name for entry in self.entry_points() for name in (*entry.reads, *entry.writes)}
        return {name: variable for name, variable in self.variables.items() if name in names}

    def entry_points(self) -> list[Signature]:
        return [*self.signatures.values(), *([self.initializer] if self.initializer else [])]

    def walk(self) -> Iterator[Op]:
        for function in list(self.functions.values()):
            yield from function.walk()
