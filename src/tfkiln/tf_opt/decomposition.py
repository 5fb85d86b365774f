"""Lowers only a function's lists to core, and writes that back as `tf.*` ops among those that it had."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from tfkiln import core
from tfkiln.backends.tensorflow.legal import make_legal
from tfkiln.backends.tensorflow.raising import raise_function
from tfkiln.core import Builder, Compound, Lowered, NotConstantError, Tensor
from tfkiln.core.compound import leaves_of, widen_all, with_leaves
from tfkiln.core.lists.variant import placeholder
from tfkiln.errors import Error, InvalidError, UnsupportedError
from tfkiln.ir import OPEN, Block, Dim, Function, Op, Region, Role, TensorType, UnrankedError, Value
from tfkiln.ir.cloning import Cloner
from tfkiln.ir.dependencies import values_used
from tfkiln.ir.dims import symbols_of
from tfkiln.ir.dtypes import I32, VARIANT
from tfkiln.rewrite.driver import Rules
from tfkiln.tf.emitter import Emitter, types_of
from tfkiln.tf.lowering import all_lowerings
from tfkiln.tf.validation import signature_fault

_XLA_UPDATES = Rules()


def is_list_op(op: Op) -> bool:
    return op.name.startswith(("tf.TensorList", "tf.EmptyTensorList"))


def decompose_lists(function: Function, xla_updates: bool = False) -> Function:
    """Each list becomes a buffer and a length. Control flow that carries one must be in regions."""
    if len(function.region.blocks) > 1:
        raise UnsupportedError(f"@{function.name} has lists and several blocks.", "Decompose before making the blocks.")
    lowered = Function(function.name, Region(Block()), function.attrs)
    walk = _Walk(Builder(lowered))
    arguments = [walk.b.wrap(lowered.body.add_argument(walk.bound(value.type, []))) for value in function.arguments]
    walk.b.insert("func.return", _tensors(function.body.terminator, walk.block(function.body, *arguments)))
    if xla_updates:
        _XLA_UPDATES.apply(lowered)
    make_legal(lowered)
    raised = raise_function(lowered)
    end = raised.body.terminator
    end.set_operands(Emitter.ahead_of(end).retyped(end.operands, types_of(function.results)))
    return raised


@_XLA_UPDATES.on("dynamic_update_slice")
def _as_xla_update(b: Builder, op: Op) -> list[Tensor]:
    x, update, *starts = b.operands(op)
    along = dict(zip(op.attrs["axes"], starts, strict=True))
    corner = core.stack([b.tensor(along.get(axis, 0), I32).astype(I32) for axis in range(x.rank)])
    return b.insert("tf.XlaDynamicUpdateSlice", [x, update, corner], [x.type])


def _tensors(user: Op, values: Sequence[Lowered]) -> list[Tensor]:
    if any(isinstance(value, Compound) for value in values):
        raise UnsupportedError(f"{user.location}: {user.name} takes a list whole.", "Stack the list first.")
    return leaves_of(values)


class _Walk:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self.values: dict[Value, Lowered] = {}

    def bound(self, type: TensorType, binds: list[str]) -> TensorType:
        """`type`, with a new symbol for each open size."""
        if OPEN not in (type.dims or ()):
            return type
        dims = [self.b.function.fresh_symbol() if dim == OPEN else dim for dim in type.shape]
        binds += [str(new) for new, old in zip(dims, type.shape, strict=True) if old == OPEN]
        return TensorType(type.dtype, tuple(dims))

    def block(self, block: Block, *arguments: Lowered) -> list[Lowered]:
        self.values.update(zip(block.arguments, arguments, strict=True))
        for op in block.ops()[:-1]:
            self.b.location = op.location
            self.values.update(zip(op.results, self._op(op), strict=False))
        return [self.values[value] for value in block.yielded]

    def _op(self, op: Op) -> Sequence[Lowered]:
        used = {value: self.values[value] for value in values_used(op)}
        operands = [used[value] for value in op.operands]
        if op.role is Role.CONSTANT and op.result.type.dtype == VARIANT:
            return all_lowerings()["_VariantConst"](self.b, op, [])
        if not any(map(is_list_op, op.walk())) and not any(isinstance(value, Compound) for value in used.values()):
            kept = self._keep(op, used)
            return self._sizes_given_by(op, operands) or kept
        if op.role is Role.LOOP:
            return self._loop(op, operands)
        if op.role is Role.BRANCH or op.name in ("tf_device.cluster", "tf_device.launch"):
            return self._one_of(op, _tensors(op, operands))
        if op.kind == "Cast":
            return operands
        if op.kind not in all_lowerings():
            _tensors(op, list(used.values()))
            raise UnsupportedError(f"{op.location}: {op.name} cannot be decomposed.", "Use other list ops.")
        if fault := signature_fault(op):
            raise InvalidError(f"{op.location}: {op.name} {fault}.")
        try:
            return all_lowerings()[op.kind](self.b, op, operands)
        except (NotConstantError, UnrankedError):
            cause = f"{op.location}: the rank of this list's elements is not known."
            raise UnsupportedError(cause, "Give it in the list's type or in its element_shape.") from None
        except Error as error:
            raise type(error)(f"{op.location}: {error}") from None

    def _keep(self, op: Op, used: dict[Value, Lowered]) -> list[Tensor]:
        tensors = dict(zip(used, leaves_of(used.values()), strict=True))
        copy, binds = Cloner({value: tensor.value for value, tensor in tensors.items()}).op(op), list[str]()
        for result in copy.results:
            result.type = self.bound(result.type, binds)
        copy.binds = tuple(binds)
        return [self.b.wrap(result) for result in self.b.block.insert(copy).results]

    def _sizes_given_by(self, op: Op, operands: list[Lowered]) -> list[Lowered] | None:
        """What lowering makes of an op that may be working out a list's element shape, if it comes to known sizes."""
        is_small = all(it.type.dtype.is_integer and len(it.type.dims or ()) < 2 for it in op.results)
        if op.role is Role.CONSTANT or not is_small or not op.spec.pure or op.kind not in all_lowerings():
            return None
        if signature_fault(op):
            return None
        with suppress(Error, NotConstantError, UnrankedError):
            results = all_lowerings()[op.kind](self.b, op, operands)
            if all(isinstance(it, Tensor) and any(e is not None for e in self.b.known_entries(it)) for it in results):
                return results
        return None

    def _loop(self, op: Op, operands: list[Lowered]) -> list[Lowered]:
        condition, body = op.blocks

        def proceed(*carried: Lowered) -> Tensor:
            return _tensors(op, self.block(condition, *carried)[:1])[0]

        results = core.while_loop(self.b, proceed, partial(self.block, body), operands)
        if (loop := self.b.block.last) and loop.name == "core.while":
            loop.name, loop.attrs = op.name, dict(op.attrs)
        return results

    def _one_of(self, op: Op, selector: list[Tensor]) -> list[Lowered]:
        """As `core.branch`, for any number of arms, and keeping the op."""
        blocks, arms, failures = [Block() for _ in op.blocks], list[list[Lowered]](), {}
        for block, source in zip(blocks, op.blocks, strict=True):
            with self.b.inside(block):
                try:
                    arms.append(self.block(source))
                except InvalidError as error:  # This arm always fails, which is an error only if it is taken.
                    self.b.check(self.b.constant(False), str(error))
                    failures[len(arms)] = error
                    arms.append([])
        if len(failures) == len(arms):
            raise failures[0]
        local = {name for block in blocks for inner in block.walk() for name in inner.binds}
        model = next(arm for index, arm in enumerate(arms) if index not in failures)
        for index in failures:
            with self.b.inside(blocks[index]):
                arms[index] = [placeholder(self.b, value, local) for value in model]
        others = range(1, len(arms))
        for ours, theirs in [*((0, other) for other in others), *((other, 0) for other in others)] * 2:
            with self.b.inside(blocks[ours]):
                arms[ours] = widen_all(self.b, arms[ours], arms[theirs], local)
        for block, source, arm in zip(blocks, op.blocks, arms, strict=True):
            with self.b.inside(block):
                self.b.insert(source.terminator.name, leaves_of(arm))
        binds: list[str] = []
        types = [self.bound(_common(column, local), binds) for column in zip(*map(leaves_of, arms), strict=True)]
        self.b.location = op.location
        return with_leaves(arms[0], self.b.insert(op.name, selector, types, dict(op.attrs), blocks, tuple(binds)))


def _common(tensors: Sequence[Tensor], local: set[str]) -> TensorType:
    shapes = [tensor.type.dims for tensor in tensors if tensor.type.dims is not None]
    if len(shapes) < len(tensors) or len(set(map(len, shapes))) > 1:
        return TensorType(tensors[0].dtype)

    def common(dims: Sequence[Dim]) -> Dim:
        return dims[0] if len(set(dims)) == 1 and local.isdisjoint(symbols_of(dims)) else OPEN

    return TensorType(tensors[0].dtype, tuple(map(common, zip(*shapes, strict=True))))
