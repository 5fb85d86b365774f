"""The running state of a reduction or a scan, and the C that starts, advances and merges it."""

from collections.abc import Sequence

from tfkiln.backends.native.codegen import vectors
from tfkiln.backends.native.codegen.bodies import Body
from tfkiln.backends.native.codegen.elements import c_type, literal
from tfkiln.core.reductions import identity_bytes
from tfkiln.ir import DType
from tfkiln.ir.dtypes import BOOL, F32, F64

_REDUCTIONS = {"add": "sum", "dot": "sum", "mul": "prod", "or": "any", "and": "all", "max": "max", "min": "min"}


class Reducer:
    """A state has one variable, or for an argmax or an argmin two: the best value and its index.

    Each is an array with an entry for each copy of the loop body or each place in a tile. A state is named by the
    letter of its arrays and the subscripts of an entry.
    """

    def __init__(self, body: Body, number: int) -> None:
        self.body, self.number, self.node = body, number, body.nest.nodes[number]
        self.is_vector = body.vector_loop is not None
        self.kind: str = self.node.detail
        self.is_search = self.kind in ("argmax", "argmin")
        self.dtypes = [self.node.dtype]
        self.identities = [identity_bytes(_REDUCTIONS.get(self.kind, "sum"), self.node.dtype)]
        if self.is_search:
            self.dtypes.insert(0, body.nest.nodes[self.node.operands[0]].dtype)
            self.identities.insert(0, identity_bytes("max" if self.kind == "argmax" else "min", self.dtypes[0]))
        self.is_compensated = self.node.kind == "reduce" and self.kind == "add" and self.node.dtype.is_float

    def state(self, letter: str, subscripts: str) -> list[str]:
        return [f"{letter}{self.number}_{part}{subscripts}" for part in range(len(self.dtypes))]

    def declare(self, letter: str, dimensions: str) -> None:
        for dtype, name in zip(self.dtypes, self.state(letter, dimensions), strict=True):
            self.body.lines.add(f"{self._type(dtype)} {name};")

    def start(self, state: Sequence[str]) -> None:
        for name, dtype, identity in zip(state, self.dtypes, self.identities, strict=True):
            value = literal(identity, dtype)
            self.body.lines.add(f"{name} = {vectors.splat(value, dtype) if self.is_vector else value};")

    def copy(self, state: Sequence[str], source: Sequence[str]) -> None:
        self.body.lines.add(*(f"{name} = {other};" for name, other in zip(state, source, strict=True)))

    def advance(self, state: Sequence[str], is_masked: bool) -> None:
        """Takes in the node's operands. If `is_masked`, lanes past `left` stay as they are."""
        terms, dtype = [self.body.operand(number, self.is_vector) for number in self.node.operands], self.node.dtype
        if self.is_search:
            values = self._chosen(self._is_better(terms[0], state[0]), terms, state)
        elif self.kind != "dot":
            values = [self._apply(self.kind, dtype, state[0], terms[0])]
        elif self.is_vector and dtype in (F32, F64):
            values = [self._apply("fma", dtype, *terms, state[0])]
        else:
            values = [self._apply("add", dtype, state[0], self._apply("mul", dtype, *terms))]
        self._assign(state, self._chosen("VFIRST_LANES(left)", values, state) if is_masked else values)

    def merge(self, state: Sequence[str], other: Sequence[str]) -> None:
        if not self.is_search:
            kind = "add" if self.kind == "dot" else self.kind
            self._assign(state, [self._apply(kind, self.node.dtype, state[0], other[0])])
            return
        is_tie = self._compare("equal", self.dtypes[0], other[0], state[0])
        is_earlier = self._apply("and", BOOL, is_tie, self._compare("less", self.dtypes[1], other[1], state[1]))
        wins = self._apply("or", BOOL, self._is_better(other[0], state[0]), is_earlier)
        self._assign(state, self._chosen(wins, other, state))

    def merge_lanes(self, state: Sequence[str]) -> None:
        """Leaves the result of all the lanes in each."""
        self.body.lines.add("KILN_UNROLL")
        with self.body.block("for (int gap = VLANES / 2; gap > 0; gap /= 2)"):
            others = self.state("o", "")
            for dtype, other, name in zip(self.dtypes, others, state, strict=True):
                self.body.lines.add(f"const {self._type(dtype)} {other} = VSHUFFLE({name}, {name}, lane ^ gap);")
            self.merge(state, others)

    def add_compensated(self, total: str, lost: str, term: str) -> None:
        """Kahan's summation: `lost` is what rounding has dropped from `total`, unless that is no longer finite."""
        dtype, type = self.node.dtype, self._type(self.node.dtype)
        with self.body.block():
            self.body.lines.add(f"const {type} term = {term} + {lost}, sum = {total} + term;")
            self.body.lines.add(f"const {type} error = term - (sum - {total}), zero = {{0}};")
            is_finite = self._compare("equal", dtype, "(error - error)", "zero")
            self.body.lines.add(
                f"{lost} = {self._apply('select', dtype, is_finite, 'error', 'zero')};", f"{total} = sum;"
            )

    def _type(self, dtype: DType) -> str:
        return vectors.VECTOR_TYPES[dtype] if self.is_vector else c_type(dtype)

    def _apply(self, kind: str, dtype: DType, *operands: str) -> str:
        return self.body.apply(kind, dtype, list(operands), dtype, self.is_vector)

    def _compare(self, kind: str, dtype: DType, left: str, right: str) -> str:
        return self.body.apply(kind, BOOL, [left, right], dtype, self.is_vector)

    def _is_better(self, value: str, best: str) -> str:
        low, high = (best, value) if self.kind == "argmax" else (value, best)
        return self._compare("less", self.dtypes[0], low, high)

    def _chosen(self, condition: str, yes: Sequence[str], no: Sequence[str]) -> list[str]:
        return [
            self._apply("select", dtype, condition, *pair) for dtype, *pair in zip(self.dtypes, yes, no, strict=True)
        ]

    def _assign(self, state: Sequence[str], values: Sequence[str]) -> None:
        """From the last to the first, since the choice of an index needs the best value as it was."""
        self.copy(state[::-1], values[::-1])
