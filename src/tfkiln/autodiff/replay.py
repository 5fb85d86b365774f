"""The forward pass: builds a core function again, with its loops recording what their gradients will need."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from typing import Any

from tfkiln import core
from tfkiln.autodiff.marks import GIVEN, with_gradient
from tfkiln.core import Builder, Tensor
from tfkiln.core.lists.tensor_list import TensorList
from tfkiln.errors import UnsupportedError
from tfkiln.ir import Block, Op, Value
from tfkiln.ir.dtypes import I32
from tfkiln.rewrite.rebuild import CoreRebuilder

_CHECKS = ("core.check", "core.require")
_COSTLY = ("matmul", "conv", "conv_transpose", "kernel_gradient", "grow")


@dataclass(frozen=True)
class Tape:
    """A loop's trip count, and some values of its body in each iteration. Lists that nothing reads are removed."""

    trip_count: Tensor
    lists: dict[Value, TensorList]


class Replay(CoreRebuilder):
    """Rebuilds one block. Its loops that have `active` results get a tape; the loops nested in those do not."""

    def __init__(self, b: Builder, active: Set[Value]) -> None:
        super().__init__(b)
        self.active = active
        self.tapes: dict[Op, Tape] = {}
        self._records = True
        self._is_rerun = False
        self._recorded: Mapping[Value, Tensor] = {}

    def rerun(self, recorded: Mapping[Value, Tensor] | None = None) -> Replay:
        """A replay for a region that the backward pass runs again. It takes the `recorded` values as they are."""
        return self._for_region(records=True, is_rerun=True, recorded=recorded)

    def given(self, block: Block, *gradients: Tensor) -> list[Tensor]:
        """Run the region of a `GIVEN` mark. The forward pass never ran it, so its checks and effects count."""
        return self._for_region(records=False, is_rerun=False).block(block, *gradients)

    def _for_region(self, records: bool, is_rerun: bool, recorded: Mapping[Value, Tensor] | None = None) -> Replay:
        inner = self.nested()
        inner.tapes, inner._records, inner._is_rerun, inner._recorded = {}, records, is_rerun, recorded or {}
        return inner

    def region(self, block: Block, *arguments: Tensor) -> list[Tensor]:
        return self._for_region(records=False, is_rerun=self._is_rerun).block(block, *arguments)

    def define(self, old: Sequence[Value], new: Sequence[Tensor], binds: Collection[str] = ()) -> None:
        """Sizes keep the spelling that they had, so that a value and its gradient have equal types."""
        super().define(old, new, binds)
        for value, tensor in zip(old, new, strict=True):
            dims = value.type.substitute(self.sizes).dims
            if dims is not None and dims != tensor.type.dims:
                self.values[value] = core.conform(tensor, dims)

    def visit(self, op: Op) -> None:
        if op.results and op.results[0] in self._recorded:
            self.define(op.results, [self._recorded[result] for result in op.results], op.binds)
        elif not (self._is_rerun and op.name in _CHECKS):
            super().visit(op)

    def plain(self, op: Op, operands: list[Tensor]) -> Sequence[Tensor]:
        if op.name == GIVEN:
            return with_gradient(self.b, operands, op.attrs["targets"], partial(self.given, op.blocks[0]))
        if self._is_rerun and not op.spec.pure:
            raise UnsupportedError(
                f"{op.location}: the gradient would run this {op.kind} again, as it is in a branch or an inner loop.",
                "Move it out of there, and pass its result in.",
            )
        return super().plain(op, operands)

    def loop(
        self, op: Op, initial: list[Tensor], condition: Callable[..., list[Tensor]], body: Callable[..., list[Tensor]]
    ) -> list[Tensor]:
        """A loop with a tape also carries a counter, and a list for each value that it records."""
        if not self._records or self.active.isdisjoint(op.results):
            return super().loop(op, initial, condition, body)
        recorded, count = _worth_recording(op.blocks[1]), len(initial)

        def proceed(_: Tensor, *carried: Any) -> Tensor:
            return condition(*carried[:count])[0]

        def step(iteration: Tensor, *carried: Any) -> list[Any]:
            inner = self._for_region(records=False, is_rerun=self._is_rerun)
            results = inner.block(op.blocks[1], *carried[:count])
            lists = [items.push(inner[value]) for items, value in zip(carried[count:], recorded, strict=True)]
            return [iteration + 1, *results, *lists]

        zero = self.b.constant(0, I32)
        empty = [TensorList.unset(value.type.dtype, zero, None) for value in recorded]
        trip_count, *results = core.while_loop(self.b, proceed, step, [zero, *initial, *empty])
        self.tapes[op] = Tape(trip_count, dict(zip(recorded, results[count:], strict=True)))
        return results[:count]


def _worth_recording(body: Block) -> list[Value]:
    """The loop-carried values, and the results that it would be costly or wrong to compute again from them."""

    def is_recorded(op: Op) -> bool:
        if op.kind in ("dynamic_slice", "gather"):
            # Reading it again would need the whole of a buffer that the loop changes, from every iteration.
            return op.operands[0].block is body
        return not op.regions and (op.kind in _COSTLY or not op.spec.pure)

    values = [*body.arguments, *(result for op in body if is_recorded(op) for result in op.results)]
    if unranked := [value for value in values if value.type.dims is None]:
        raise UnsupportedError(
            f"{(unranked[0].op or body.terminator).location}: a gradient cannot record a value of unknown rank.",
            "Give it a shape with tf.ensure_shape.",
        )
    return values
