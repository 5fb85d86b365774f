"""Products, convolutions and pools as one thing, `kiln_layer`: from rows, perhaps under a window, to rows."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from tfkiln.backends.native import vocabulary
from tfkiln.backends.native.select.calls import Field, Pointer, Struct, struct
from tfkiln.backends.native.select.epilogues import Epilogue
from tfkiln.backends.native.select.maps import Operand
from tfkiln.backends.native.select.matrices import Matrix
from tfkiln.backends.native.select.plan import Plan
from tfkiln.backends.native.select.windows import Window, usual
from tfkiln.ir import Dim, Op, Value

X, ADDEND = -2, -1
"""Numbers for these two inputs of a layer, as in `kiln_link`. Those from 0 on are its map's operands."""


@dataclass(eq=False)
class Layer:
    kernel: str
    op: Op
    rows: Dim
    columns: Dim
    """Of all the groups."""
    x: Operand | None
    epilogue: Epilogue
    window: Window | None = None
    depth: Dim = 0
    """The terms of each sum."""
    groups: int = 1
    stack: Dim = 1
    """How many matrices of `rows` rows there are, each with weights of its own."""
    matrix: Matrix | None = None
    """Its weights, if they are constant."""
    fields: dict[str, Field | Value | None] = field(default_factory=dict)
    """Those of its weights, and those that only products have."""
    scratch_floats: int = 0
    first_column: Dim | None = None
    """If its result is a wider tensor that it updates in place, where in that its own columns begin."""

    def take_write(self, plan: Plan) -> None:
        """Writes its columns where a write into a wider tensor would have put them."""
        op, shape = plan.next_op(self.result), self.result.type.shape
        if op is None or op.name != vocabulary.WRITE or op.operands[0] is self.result or op.attrs["room"] != 0:
            return
        if shape[:-1] == op.result.type.shape[:-1] and shape[-1] == self.columns and self.stack == 1:
            self.epilogue.ops.append(op)
            self.epilogue.result, self.first_column = op.result, op.attrs["starts"][-1]

    @property
    def ops(self) -> list[Op]:
        return list(dict.fromkeys([self.op, *self.epilogue.ops]))

    @property
    def result(self) -> Value:
        return self.epilogue.result

    @property
    def inputs(self) -> dict[int, Operand]:
        operands = self.epilogue.map.operands if self.epilogue.map else ()
        numbered = {X: self.x, ADDEND: self.epilogue.addend, **dict(enumerate(operands))}
        return {number: operand for number, operand in numbered.items() if operand}

    @property
    def cycles(self) -> float:
        """For each row."""
        mapping = self.epilogue.map.cycles if self.epilogue.map else 0
        return (usual(self.depth) + 2 + mapping) * usual(self.columns) / 16

    def describe(self, linked: Collection[int] = (), writes: bool = True, type: str = "kiln_layer") -> Struct:
        """In a chain, the `linked` inputs come from earlier layers, and only the last layer `writes` its result."""
        epilogue, y_row = self.epilogue, self.columns if self.first_column is None else self.result.type.shape[-1]
        return struct(
            type,
            rows=struct(end=self.rows),
            x=self.x.describe_matrix() if self.x and X not in linked else None,
            y=struct(values=Pointer(self.result, self.first_column or 0), row=y_row) if writes else None,
            addend=epilogue.addend.describe_matrix() if epilogue.addend and ADDEND not in linked else None,
            clamp=epilogue.clamp,
            map=epilogue.map.describe(set(linked)) if epilogue.map else None,
            **({"window": self.window.describe() if self.window else None} | self.fields),
        )

    def call(self, plan: Plan) -> None:
        plan.call(self.kernel, self.describe(), self.result, self.ops, self.scratch_floats)
