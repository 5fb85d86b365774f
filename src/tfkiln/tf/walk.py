"""Lowers a function of `tf.*` ops to core in one walk, which is also its shape inference and constant folding."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from tfkiln import core
from tfkiln.core import Builder, Lowered, NotConstantError, Tensor
from tfkiln.errors import BlockedError, Blocker, InvalidError, UnsupportedError, did_you_mean
from tfkiln.ir import OPEN, Block, Function, Op, Region, Role, TensorType, UnrankedError, Value
from tfkiln.ir.dtypes import BOOL, VARIANT
from tfkiln.tf import vocabulary
from tfkiln.tf.lowering import Lowering, all_lowerings, keep, lowering_of, plain
from tfkiln.tf.lowerings.casts import truth


def lower_function(
    function: Function,
    argument_types: Sequence[TensorType] | None = None,
    keep_unknown: bool = False,
    values: dict[Value, Lowered] | None = None,
) -> Function:
    """`function` has its calls inlined and its control flow in regions. `values` is filled with what each became."""
    lowered = Function(function.name, Region(Block()), symbols_made=function.symbols_made)
    for type in argument_types or [argument.type for argument in function.arguments]:
        dims = type.dims and tuple(lowered.fresh_symbol() if dim == OPEN else dim for dim in type.dims)
        lowered.body.add_argument(TensorType(plain(type.dtype), dims))
    b = Builder(lowered)
    walk = Walk(b, keep_unknown, {} if values is None else values)
    try:
        results = walk.block(function.body, *map(b.wrap, lowered.arguments))
    except _BlockedResultError:
        results = []
    except InvalidError:
        if not walk.blockers:
            raise
        results = []
    tensors = [result for result in results if isinstance(result, Tensor)]
    if len(tensors) < len(results):
        walk.blockers.append(Blocker(function.name, "an output is a list.", "Stack it into a tensor in the model."))
    if walk.blockers:
        raise BlockedError("compiling", walk.blockers)
    b.insert("func.return", tensors)
    return lowered


class _BlockedResultError(Exception):
    """A block yields what a blocked op should have made."""


class _LocatedError(InvalidError):
    """Its message already names the layer."""


@dataclass
class Walk:
    """Goes on past a blocker, skipping what depends on it, so that all are found at once."""

    b: Builder
    keep_unknown: bool = False
    values: dict[Value, Lowered] = field(default_factory=dict)
    blockers: list[Blocker] = field(default_factory=list)

    def block(self, block: Block, *arguments: Lowered) -> list[Lowered]:
        self.values.update(zip(block.arguments, arguments, strict=True))
        for op in block.ops()[:-1]:
            self.b.location = op.location
            try:
                self.values.update(zip(op.results, self._op(op), strict=False))
            except _BlockedResultError:
                self.blockers += [_unknown(inner) for inner in op.walk() if self._is_unknown(inner)]
            except UnsupportedError as error:
                self.blockers.append(Blocker(str(op.location), error.cause, error.remedy))
            except _LocatedError:
                raise
            except InvalidError as error:
                raise _LocatedError(f"{op.location}: {error}") from None
        return self._known(block.yielded)

    def _known(self, values: Sequence[Value]) -> list[Lowered]:
        try:
            return [self.values[value] for value in values]
        except KeyError:
            raise _BlockedResultError from None

    def _is_unknown(self, op: Op) -> bool:
        return op.role in (Role.PLAIN, Role.CALL) and op.kind not in all_lowerings() and not self.keep_unknown

    def _op(self, op: Op) -> Sequence[Lowered]:
        operands = self._known(op.operands)
        if op.role is Role.LOOP:
            condition, body = op.blocks
            return core.while_loop(
                self.b,
                lambda *carried: _truth(self.block(condition, *carried)[0]),
                partial(self.block, body),
                operands,
            )
        if op.role is Role.BRANCH:
            return self._branch(op, operands[0], 0)
        if self._is_unknown(op):
            raise _BlockedResultError
        if lowering := lowering_of(_kind(op), operands):
            with suppress(NotConstantError, UnrankedError):  # It is lowered again at run time, with its real operands.
                return self._lower(lowering, op, operands)
        return keep(self.b, op, operands, _hinted_types(op))

    def _lower(self, lowering: Lowering, op: Op, operands: list[Lowered]) -> list[Lowered]:
        """If the op needs a constant and has a choice of two, it is lowered for each in a branch."""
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

    def _branch(self, op: Op, selector: Lowered, first: int) -> list[Lowered]:
        """A Case is a chain of tests; an index out of range takes the last arm."""
        assert isinstance(selector, Tensor)
        arm, *rest = op.blocks[first:]
        if not rest:
            return self.block(arm)
        self.b.location = op.location
        taken = core.equal(_scalar(selector), first) if op.kind == "CaseRegion" else _truth(selector)
        return core.branch(taken, lambda: self.block(arm), lambda: self._branch(op, selector, first + 1))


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


def _truth(x: Lowered) -> Tensor:
    assert isinstance(x, Tensor)
    b = x.builder
    if x.type.dims is None:
        return b.insert("tf.ToBool", [x], [TensorType(BOOL, ())], {"T": x.dtype})[0]
    return truth(b, x)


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
    if vocabulary.op_def(op.kind) is None:
        return Blocker(
            str(op.location), f"{op.kind} is not a TensorFlow op.{did_you_mean(op.kind, all_lowerings())}", remedy
        )
    return Blocker(str(op.location), f"the op {op.kind} is not supported.", remedy)
