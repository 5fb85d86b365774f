"""An instrumented copy of a model. It tells what a call reached, and how far rounding errors can move its outputs."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tfkiln.analysis.loops import counted_loop
from tfkiln.core.definitions import define, same_type
from tfkiln.ir import Array, Block, Module, Op, Role, Value
from tfkiln.passes.quantize import ranges as ranges  # It defines `core.observe`.
from tfkiln.reports.samples import Feed
from tfkiln.runtime.calibration import interpreted

FLOAT_TOLERANCE = 2e-4
"""The default. A larger tolerance is taken to be for a quantised export, in which a tensor's values share one step."""
_APPROXIMATED = ("gelu", "log_softmax", "erfc")
"""Their kernels have an absolute error, about this share of the tolerance, where the result is near zero."""
_APPROXIMATED_SHARE = 1e-3
_MAY_ADD_A_MASK = ("add", "sub", "select")

define("disturb", same_type, evaluate=lambda x, by: by(x), pure=False)


class Probe:
    """Modifies the core module that it is given."""

    def __init__(self, module: Module) -> None:
        self.lookups: dict[Op, list[Array]] = {}
        """For each gather from a table of weights, its indices in the last call."""
        self.choices: dict[Op, set[bool]] = {}
        """For each branch and each `tf.where`, the ways that it has gone in any call."""
        self.tables = {op: op.operands[0].constant for op in module.walk() if _is_lookup(op)}
        self.is_random = any(op.name == "core.random" for op in module.walk())
        has_effects = any(op.name.startswith("tf.") and not op.spec.pure for op in module.walk())
        self.is_stateful = has_effects or bool(module.mutable_variables())
        self._noise: tuple[np.random.Generator, float] | None = None
        for op in list(module.walk()):
            if op in self.tables:
                _observe_operand(op, 1, self.lookups.setdefault(op, []).append)
            elif op.name == "core.if" or (op.name == "core.select" and op.location.kind.startswith("Select")):
                _observe_operand(op, 0, partial(_note_ways, self.choices.setdefault(op, set())))
        for signature in module.signatures.values():
            self._disturb_block(module.functions[signature.function].body)
        self.compiled = interpreted(module)

    def call(self, key: str, feed: Feed) -> dict[str, Array]:
        for indices in self.lookups.values():
            indices.clear()
        results: dict[str, Array] = self.compiled.signatures[key](feed)
        return results

    def start_trial(self, number: int, tolerance: float) -> None:
        """From now on every float is off by about `tolerance`. An odd trial's errors are the opposite of the last's."""
        self.compiled.reset()
        self._noise = np.random.default_rng(number // 2), -tolerance if number % 2 else tolerance

    def _disturb_block(self, block: Block) -> None:
        for value in [*block.arguments, *(result for op in block for result in op.results)]:
            if (value.type.dtype.is_float or value.type.dtype.is_complex) and value.constant is None:
                self._disturb(value)
        for op in block:
            if op.role is not Role.LOOP or counted_loop(op):  # With errors in it, a loop might never converge.
                for inner in op.blocks:
                    self._disturb_block(inner)

    def _disturb(self, value: Value) -> None:
        if value.op and value.op.kind == "disturb":
            return
        op = Op("core.disturb", [], [value.type], {"by": partial(self._with_errors, value.op.kind if value.op else "")})
        value.block.insert(op, value.op.next if value.op else value.block.first)
        value.replace_uses(op.result)
        op.set_operands([value])

    def _with_errors(self, kind: str, x: Array) -> Array:
        if self._noise is None:
            return x
        generator, error = self._noise
        sizes = np.nan_to_num(np.abs(x), posinf=0)
        if abs(error) > FLOAT_TOLERANCE and kind not in _MAY_ADD_A_MASK:
            sizes = sizes.max(initial=0)
        elif kind in _APPROXIMATED:
            sizes = sizes + _APPROXIMATED_SHARE
        if x.dtype.itemsize == 2:
            error = float(np.copysign(max(abs(error), 2.0**-7), error))  # A smaller one would be rounded away.
        noise = generator.standard_normal(x.shape, np.float32) * error * sizes
        return np.asarray(x + noise * (1 + 1j) if x.dtype.kind == "c" else x + noise, x.dtype)


def rows_of(lookup: Op) -> int:
    rows = lookup.operands[0].type.shape[0]
    assert isinstance(rows, int)
    return rows


def _is_lookup(op: Op) -> bool:
    if op.name != "core.gather" or op.attrs["axis"] or op.operands[1].constant is not None:
        return False
    table = op.operands[0]
    is_stored = table.constant is not None or table.producer("core.widen_weights") or table.owner is op.block
    return bool(is_stored) and table.type.dtype.is_float and isinstance(table.type.shape[0], int)


def _observe_operand(op: Op, position: int, record: Callable[[Array], None]) -> None:
    op.block.insert(Op("core.observe", [op.operands[position]], attrs={"record": record}), op)


def _note_ways(ways: set[bool], condition: Array) -> None:
    ways.update(np.unique(condition).tolist())
