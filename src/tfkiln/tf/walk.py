"""Lowers a function of `tf.*` ops to core in one walk, which is also its shape inference and constant folding."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from tfkiln import core
from tfkiln.core import Builder, Lowered, NotConstantError, Tensor
from tfkiln.errors import BlockedError, Blocker, InvalidError, UnsupportedError, did_you_mean
from tfkiln.ir import OPEN, Function, Op, Role, TensorType, UnrankedError, Value
from tfkiln.ir.dtypes import BOOL, VARIANT
from tfkiln.rewrite.rebuild import Rebuilder, start_rebuilding
from tfkiln.tf import vocabulary
from tfkiln.tf.lowering import Lowering, all_lowerings, keep, lowering_of, plain
from tfkiln.tf.lowerings import casts
from tfkiln.tf.stand_ins import STAND_IN


def lower_function(
    function: Function,
    argument_types: Sequence[TensorType] | None = None,
    keep_unknown: bool = False,
) -> Function:
    """`function` has its calls inlined and its control flow in regions."""
    types = argument_types or [argument.type for argument in function.arguments]
    b, arguments = start_rebuilding(function, (TensorType(plain(type.dtype), type.dims) for type in types))
    lowerer = Lowerer(b, keep_unknown)
    try:
        results = lowerer.block(function.body, *arguments)
    except _BlockedResultError:
        results = []
    except InvalidError:
        if not lowerer.blockers:
            raise
        results = []
    tensors = [result for result in results if isinstance(result, Tensor)]
    if len(tensors) < len(results):
        lowerer.blockers.append(Blocker(function.name, "an output is a list.", "Stack it into a tensor in the model."))
    if lowerer.blockers:
        raise BlockedError("compiling", lowerer.blockers)
    b.insert("func.return", tensors)
    return b.function


class _BlockedResultError(Exception):
    """A value is needed that a blocked op should have made."""


class _LocatedError(InvalidError):
    """An `InvalidError` whose message already names the layer."""


class Lowerer(Rebuilder[Lowered]):
    """Goes on past a blocker, skipping what depends on it, so that all are found at once."""

    def __init__(self, b: Builder, keep_unknown: bool = False) -> None:
        super().__init__(b)
        self.keep_unknown = keep_unknown
        self.blockers: list[Blocker] = []

    def __getitem__(self, value: Value) -> Lowered:
        if value not in self.values:
            raise _BlockedResultError
        return self.values[value]

    def visit(self, op: Op) -> None:
        try:
            super().visit(op)
        except _BlockedResultError:
            self.blockers += [_unknown(inner) for inner in op.walk() if self._is_unknown(inner)]
        except UnsupportedError as error:
            self.blockers.append(Blocker(str(op.location), error.cause, error.remedy))
        except _LocatedError:
            raise
        except InvalidError as error:
            raise _LocatedError(f"{op.location}: {error}") from None

    def truth(self, values: Sequence[Lowered]) -> Tensor:
        x = super().truth(values)
        if x.type.dims is None:
            return self.b.insert("tf.ToBool", [x], [TensorType(BOOL, ())], {"T": x.dtype})[0]
        return casts.truth(self.b, x)

    def takes_arm(self, op: Op, operands: list[Lowered], index: int) -> Tensor:
        """As in TensorFlow, a Case whose index is out of range takes its last arm."""
        if op.kind != "CaseRegion":
            return self.truth(operands)
        assert isinstance(operands[0], Tensor)
        return core.equal(_scalar(operands[0]), index)

    def plain(self, op: Op, operands: list[Lowered]) -> Sequence[Lowered]:
        if self._is_unknown(op):
            raise _BlockedResultError
        if lowering := lowering_of(_kind(op), operands):
            with suppress(NotConstantError, UnrankedError):  # It is lowered again at run time, with its real operands.
                return self._lower(lowering, op, operands)
        return keep(self.b, op, operands, _hinted_types(op))

    def _is_unknown(self, op: Op) -> bool:
        return op.role in (Role.PLAIN, Role.CALL) and op.kind not in all_lowerings() and not self.keep_unknown

    def _lower(self, lowering: Lowering, op: Op, operands: list[Lowered]) -> list[Lowered]:
        """An op that needs a constant, and is given a choice between two, becomes a branch with an arm for each."""
        try:
            results = lowering(self.b, op, operands)
        except NotConstantError:
            at, choice = next(_choices(operands), (0, None))
            if choice is None:
                raise
            condition, *options = self.b.operands(choice)
            first, second = ([*operands[:at], option, *operands[at + 1 :]] for option in options)
            lower = partial(self._lower, lowering, op)
            return core.branch(condition, partial(lower, first), partial(lower, second))
        assert len(results) >= len(op.results), f"the lowering of {op.kind} gives too few results"
        return results


def _kind(op: Op) -> str:
    if op.role is Role.CONSTANT:
        return "_VariantConst" if op.result.type.dtype == VARIANT else "Const"
    return op.kind


def _choices(operands: Sequence[Lowered]) -> Iterator[tuple[int, Op]]:
    """The operands that one condition picks, whole, from two constants."""
    for index, operand in enumerate(operands):
        if isinstance(operand, Tensor) and (choice := operand.producer("select")):
            condition, *options = choice.operands
            if condition.type.dims == () and all(x.constant is not None and x.type == operand.type for x in options):
                yield index, choice


def _scalar(x: Tensor) -> Tensor:
    return x.builder.emit("reshape", x, shape=()) if x.type.dims is None else core.reshape(x, ())


def _hinted_types(op: Op) -> list[TensorType]:
    """Of the shapes that the file records, only the ranks are believed, and those are checked at run time."""
    hints = [hint.dims for hint in op.attrs.get("_output_shapes", ())]
    shapes = hints if len(hints) == len(op.results) else [result.type.dims for result in op.results]
    return [
        TensorType(result.type.dtype, dims and (OPEN,) * len(dims))
        for result, dims in zip(op.results, shapes, strict=True)
    ]


def _unknown(op: Op) -> Blocker:
    remedy = "Cut the model around it with --input and --output, or add a lowering with tfkiln.lowers."
    if op.role is Role.CALL:
        return Blocker(str(op.location), "it calls a function that is recursive or missing.", "Write it as a loop.")
    if STAND_IN in op.attrs:
        cause = f"the model holds only a stand-in for {op.kind}: a function that ignores its inputs."
        return Blocker(str(op.location), cause, remedy)
    if vocabulary.op_def(op.kind) is None:
        return Blocker(
            str(op.location), f"{op.kind} is not a TensorFlow op.{did_you_mean(op.kind, all_lowerings())}", remedy
        )
    return Blocker(str(op.location), f"the op {op.kind} is not supported.", remedy)
