"""Lowers only a function's lists to core, and writes that back as `tf.*` ops among those that it had."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tfkiln import core
from tfkiln.backends.tensorflow.legal import make_legal
from tfkiln.backends.tensorflow.raising import raise_function
from tfkiln.core import Builder, Compound, Lowered, NotConstantError, Tensor
from tfkiln.core.compound import leaves_of, widen_all, with_leaves
from tfkiln.core.lists.variant import placeholder
from tfkiln.errors import Error, InvalidError, UnsupportedError
from tfkiln.ir import OPEN, Block, Dim, Function, Op, Role, TensorType, UnrankedError, Value
from tfkiln.ir.cloning import Cloner
from tfkiln.ir.dependencies import values_used
from tfkiln.ir.dims import symbols_of
from tfkiln.ir.dtypes import I32, VARIANT
from tfkiln.rewrite.rebuild import Rebuilder, bind_open_sizes, start_rebuilding
from tfkiln.rewrite.rules import Rules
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
    b, arguments = start_rebuilding(function, types_of(function.arguments))
    b.insert("func.return", _tensors(function.body.terminator, _ListLowerer(b).block(function.body, *arguments)))
    lowered = replace(b.function, attrs=function.attrs)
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


class _ListLowerer(Rebuilder[Lowered]):
    """Lowers the ops that touch a list, and copies the others. Loops and branches keep their names and attributes."""

    def op(self, op: Op, operands: list[Lowered]) -> Sequence[Lowered]:
        used = {value: self[value] for value in values_used(op)}
        if op.role is Role.CONSTANT and op.result.type.dtype == VARIANT:
            return all_lowerings()["_VariantConst"](self.b, op, [])
        if any(map(is_list_op, op.walk())) or any(isinstance(value, Compound) for value in used.values()):
            return super().op(op, operands)
        copied = self._copy(op, used)
        return self._sizes_given_by(op, operands) or copied

    def plain(self, op: Op, operands: list[Lowered]) -> Sequence[Lowered]:
        if op.name in ("tf_device.cluster", "tf_device.launch"):
            return self.branch(op, operands, [partial(self.region, block) for block in op.blocks])
        if op.kind == "Cast":
            return operands
        if op.kind not in all_lowerings():
            _tensors(op, [self[value] for value in values_used(op)])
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

    def _copy(self, op: Op, used: dict[Value, Lowered]) -> list[Tensor]:
        tensors = dict(zip(used, leaves_of(used.values()), strict=True))
        copy = Cloner({value: tensor.value for value, tensor in tensors.items()}).op(op)
        types, copy.binds = bind_open_sizes(self.b.function, types_of(copy.results))
        for result, type in zip(copy.results, types, strict=True):
            result.type = type
        return [self.b.wrap(result) for result in self.b.block.insert(copy).results]

    def _sizes_given_by(self, op: Op, operands: list[Lowered]) -> list[Lowered] | None:
        """An op on small integers may be computing a list's element shape. Its lowering is used if it finds sizes."""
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

    def truth(self, values: Sequence[Lowered]) -> Tensor:
        if isinstance(values[0], Compound):
            raise UnsupportedError(f"{self.b.location}: a loop's condition is a list.", "Stack the list first.")
        return values[0]

    def loop(
        self,
        op: Op,
        initial: list[Lowered],
        condition: Callable[..., list[Lowered]],
        body: Callable[..., list[Lowered]],
    ) -> list[Lowered]:
        results = super().loop(op, initial, condition, body)
        if (loop := self.b.block.last) and loop.name == "core.while":
            loop.name, loop.attrs = op.name, dict(op.attrs)
        return results

    def branch(self, op: Op, operands: list[Lowered], arms: Sequence[Callable[[], list[Lowered]]]) -> list[Lowered]:
        """Unlike `core.branch`, this keeps all the arms in one op, even if its selector is a constant."""
        selector, blocks = _tensors(op, operands), [Block() for _ in arms]
        yielded, failures = self._trace_arms(blocks, arms)
        local = {name for block in blocks for inner in block.walk() for name in inner.binds}
        successful = next(values for index, values in enumerate(yielded) if index not in failures)
        for index in failures:
            with self.b.inside(blocks[index]):
                yielded[index] = [placeholder(self.b, value, local) for value in successful]
        # Twice over, the first arm takes a layout that can hold every other's, and then the others take the first's.
        others = range(1, len(arms))
        for ours, theirs in [*((0, other) for other in others), *((other, 0) for other in others)] * 2:
            with self.b.inside(blocks[ours]):
                yielded[ours] = widen_all(self.b, yielded[ours], yielded[theirs], local)
        for block, source, values in zip(blocks, op.blocks, yielded, strict=True):
            with self.b.inside(block):
                self.b.insert(source.terminator.name, leaves_of(values))
        columns = zip(*map(leaves_of, yielded), strict=True)
        types, binds = bind_open_sizes(self.b.function, (_common(column, local) for column in columns))
        self.b.location = op.location
        return with_leaves(yielded[0], self.b.insert(op.name, selector, types, dict(op.attrs), blocks, binds))

    def _trace_arms(
        self, blocks: Sequence[Block], arms: Sequence[Callable[[], list[Lowered]]]
    ) -> tuple[list[list[Lowered]], list[int]]:
        """What each arm yields, and the positions of those that always fail. Failing is an error only if all do."""
        yielded: list[list[Lowered]] = []
        failures: dict[int, InvalidError] = {}
        for index, (block, arm) in enumerate(zip(blocks, arms, strict=True)):
            with self.b.inside(block):
                try:
                    yielded.append(arm())
                except InvalidError as error:
                    self.b.check(self.b.constant(False), str(error))
                    failures[index] = error
                    yielded.append([])
        if len(failures) == len(arms):
            raise failures[0]
        return yielded, list(failures)


def _common(tensors: Sequence[Tensor], local: set[str]) -> TensorType:
    shapes = [tensor.type.dims for tensor in tensors if tensor.type.dims is not None]
    if len(shapes) < len(tensors) or len(set(map(len, shapes))) > 1:
        return TensorType(tensors[0].dtype)

    def common(dims: Sequence[Dim]) -> Dim:
        return dims[0] if len(set(dims)) == 1 and local.isdisjoint(symbols_of(dims)) else OPEN

    return TensorType(tensors[0].dtype, tuple(map(common, zip(*shapes, strict=True))))
