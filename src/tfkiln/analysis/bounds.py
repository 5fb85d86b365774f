"""Derives an upper bound on every size in a function from the bounds that the user gives.

Static memory and memory budgets use them. Safety does not depend on them: a buffer that exceeds its slot is an error at
run time.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from tfkiln.analysis.loops import counted_loop, is_fixed_size, scalar_dim
from tfkiln.errors import Blocker
from tfkiln.ir import Block, Dim, Function, Op, Role, Value
from tfkiln.ir.dependencies import symbol_sources
from tfkiln.ir.dims import Atom, product, symbol, terms_of

_ROUNDS = 3


class Bounds:
    """The bounds of one function.

    A key of `given` names an open size, an integer input, or a layer whose result has a size that depends on data.
    """

    def __init__(self, function: Function, inputs: Sequence[str], given: Mapping[str, int]) -> None:
        self._given = given
        self._open = list(symbol_sources(function.arguments))
        self._layers = {name: str(op.location) for op in function.walk() for name in op.binds}
        self._counts = {name: x for name, x in zip(inputs, function.arguments, strict=False) if _is_count(x)}
        self._known: dict[str | Value, float] = {name: given.get(name, math.inf) for name in self._open}
        self._known |= {argument: given.get(name, math.inf) for name, argument in self._counts.items()}
        self.trip_counts: dict[Op, float] = {}
        """The most iterations that each loop can run."""
        self._walk(function.body)

    @property
    def names(self) -> set[str]:
        """The names that `given` may use."""
        return {*self._open, *self._counts, *self._layers.values()}

    @property
    def sizes(self) -> dict[str, int]:
        """The symbols that have a bound, at that bound."""
        return {key: int(bound) for key, bound in self._known.items() if isinstance(key, str) and bound < math.inf}

    def largest(self, dim: Dim) -> float:
        """The upper bound of `dim`, or infinity if it has none."""
        return self._range(dim)[1]

    def blockers(self, needed: set[str]) -> Iterator[Blocker]:
        """Explains which symbols among `needed` have no bound.

        Open sizes come first, since the others follow from them.
        """
        unbounded = sorted(name for name in needed if self._known.get(name, math.inf) == math.inf)
        missing = [name for name in self._open if name not in self._given] if unbounded else []
        for name in missing:
            yield Blocker(name, "this size is open, so memory has no bound.", f"Give one with --bound {name}=N.")
        if missing:
            return
        counts = "".join(
            f" If it follows `{name}`, --bound {name}=N will do." for name in self._counts if name not in self._given
        )
        for layer in (self._layers.get(name, "the model") for name in unbounded):
            remedy = f"Give one with --bound {layer}=N.{counts}"
            yield Blocker(layer, "a size here depends on data, so its memory has no bound.", remedy)

    def _range(self, dim: Dim) -> tuple[float, float]:
        low = high = 0.0
        for atoms, factor in terms_of(dim).items():
            term = (float(factor), float(factor))
            for atom in atoms:
                corners = [a * b if a and b else 0 for a in term for b in self._atom_range(atom)]
                term = min(corners), max(corners)
            low, high = low + term[0], high + term[1]
        return low, high

    def _atom_range(self, atom: Atom) -> tuple[float, float]:
        if atom.kind == "symbol":
            return 0, self._known.get(atom.text, math.inf)
        lows, highs = zip(*map(self._range, atom.args), strict=True)
        if atom.kind == "floordiv":
            high = max(highs[0], 0) / max(lows[1], 1)
            return min(lows[0], 0), high if math.isinf(high) else math.floor(high)
        return (max if atom.kind == "max" else min)(lows), (min if atom.kind == "min" else max)(highs)

    def _scalar(self, value: Value) -> float:
        dim = scalar_dim(value)
        return self._known.get(value, math.inf) if dim is None else self.largest(dim)

    def _bind(self, op: Op, name: str, bound: float) -> None:
        self._known[name] = max(min(bound, self._given.get(str(op.location), math.inf)), 0)

    def _walk(self, block: Block) -> None:
        for op in block:
            if op.role is Role.LOOP:
                self._loop(op)
            elif op.role is Role.BRANCH:
                self._branch(op)
            elif op.binds:
                x, last = op.operands[0], op.operands[-1]
                rows = self._scalar(last) if op.kind != "nonzero" else 0
                self._bind(op, op.binds[0], rows if op.kind == "size" else max(rows, self.largest(x.type.shape[0])))
            elif len(op.results) == 1 and _is_count(op.results[0]):
                self._known[op.result] = self._arithmetic(op)

    def _arithmetic(self, op: Op) -> float:
        bounds = [self._scalar(operand) for operand in op.operands]
        if op.kind == "sub" and (taken := scalar_dim(op.operands[1])) is not None:
            return bounds[0] - self._range(taken)[0]
        if op.kind == "mul" and any(isinstance(dim := scalar_dim(x), int) and dim >= 0 for x in op.operands):
            return bounds[0] * bounds[1] if all(bounds) else 0
        if op.kind in ("max", "select", "cast", "reshape"):
            return max(bounds[-2:])
        return sum(bounds) if op.kind == "add" else min(bounds) if op.kind == "min" else math.inf

    def _passed(self, op: Op, sources: Sequence[Value]) -> dict[str | Value, float]:
        """The bounds that `sources` bring to the results of `op`, and to its symbols."""
        passed: dict[str | Value, float] = {to: self._scalar(at) for at, to in zip(sources, op.results, strict=True)}
        for name, (result, axis) in symbol_sources(op.results).items():
            if name in op.binds:
                bound = self.largest(sources[result.index].type.shape[axis])
                passed[name] = min(bound, self._given.get(str(op.location), math.inf))
        return passed

    def _branch(self, op: Op) -> None:
        for arm in op.blocks:
            self._walk(arm)
        first, second = (self._passed(op, arm.yielded) for arm in op.blocks)
        self._known |= {key: max(first[key], second[key]) for key in first}

    def _loop(self, op: Op) -> None:
        """Bounds what a loop carries.

        A value that grows by a fixed step gets the bound that the trip count implies. Any other must reach a fixed
        point in a few rounds, or has no bound.
        """
        counted, carried = counted_loop(op), self._passed(op, op.operands)
        trips = max(min(map(self._scalar, counted.limits)) - self._range(counted.start)[0], 0) if counted else math.inf
        self.trip_counts[op], steps = trips, dict(self._steps(op))
        carried |= {key: carried[key] + (step * trips if step > 0 and trips else 0) for key, step in steps.items()}
        carried |= {name: min(carried[name], self._given.get(str(op.location), math.inf)) for name in op.binds}
        for round in range(_ROUNDS + len(carried)):
            self._known |= carried
            for block in op.blocks:
                self._known |= {argument: carried[op.results[argument.index]] for argument in block.arguments}
                self._walk(block)
            after = self._passed(op, op.blocks[1].yielded)
            grown = {key: bound for key, bound in after.items() if key not in steps and bound > carried[key]}
            if not grown:
                return
            carried |= grown if round < _ROUNDS else dict.fromkeys(grown, math.inf)
        self._known |= carried

    def _steps(self, op: Op) -> Iterator[tuple[str | Value, float]]:
        """The counters and sizes that grow by a fixed amount in each iteration, with that amount."""
        body = op.blocks[1]
        for before, after, result in zip(body.arguments, body.yielded, op.results, strict=True):
            if (add := after.producer("core.add")) and before in add.operands:
                left, right = add.operands
                step = scalar_dim(right if left is before else left)
                if isinstance(step, int):
                    yield result, step
        for name, (result, axis) in symbol_sources(op.results).items():
            step = body.yielded[result.index].type.shape[axis] - symbol(name)
            if name in op.binds and is_fixed_size(step, op):
                yield name, self.largest(step)


def _is_count(value: Value) -> bool:
    return value.type.dtype.is_integer and product(value.type.shape) == 1
