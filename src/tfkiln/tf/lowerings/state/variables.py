"""Plain and sparse updates, and what is left of handles and locks."""

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.indexing import Combine
from tfkiln.ir import Op, TensorType
from tfkiln.ir.dtypes import BOOL, RESOURCE
from tfkiln.tf.lowering import keep, lowers
from tfkiln.tf.lowerings.operands import check_indices, expect
from tfkiln.tf.lowerings.scattering import scatter_rows
from tfkiln.tf.lowerings.state import updates, value_form


@updates("AssignAddVariableOp")
def assign_add(b: Builder, x: Tensor, delta: Tensor) -> Tensor:
    return x + core.conform(delta, x.shape, "the update")


@updates("AssignSubVariableOp")
def assign_sub(b: Builder, x: Tensor, delta: Tensor) -> Tensor:
    return x - core.conform(delta, x.shape, "the update")


_COMBINES: dict[str, Combine] = {"Update": "set", "Add": "add", "Mul": "mul", "Min": "min", "Max": "max"}


@updates(*(f"ResourceScatter{name}" for name in _COMBINES))
def scatter(b: Builder, x: Tensor, indices: Tensor, rows: Tensor, *, op: Op) -> Tensor:
    return _scattered(x, indices, rows, _COMBINES[op.kind.removeprefix(value_form("ResourceScatter"))])


@updates("ResourceScatterSub")
def scatter_sub(b: Builder, x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    return _scattered(x, indices, -rows, "add")


@updates("ResourceScatterDiv")
def scatter_div(b: Builder, x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    """One division after another, because the product of a row's divisors could overflow."""
    if x.dtype.is_integer:
        b.check(core.not_equal(rows, 0), "integer division by zero")
    rows = core.reshape(_rows_for(x, indices, rows), (indices.size, *x.shape[1:]))

    def divide(iteration: Tensor, x: Tensor) -> list[Tensor]:
        at = [core.gather(core.flatten(indices), iteration)]
        return [core.dynamic_update_slice(x, core.dynamic_slice(x, at, [1]) / core.gather(rows, iteration), at)]

    return core.for_loop(b, indices.size, divide, [x])[0]  # type: ignore[no-any-return]


def _scattered(x: Tensor, indices: Tensor, rows: Tensor, combine: Combine) -> Tensor:
    return scatter_rows(x, indices, _rows_for(x, indices, rows), combine)


def _rows_for(x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    expect(x.rank > 0, "a scalar variable has no rows to update")
    check_indices(indices, x.shape[0])
    shape = (*indices.shape, *x.shape[1:])
    return core.conform(rows, shape, "the update") if rows.rank else core.broadcast_to(rows, shape)


@updates("ResourceCountUpTo")
def count_up_to(b: Builder, x: Tensor, *, limit: int) -> list[Tensor]:
    b.check(x < limit, f"this counter has reached its limit of {limit}")
    return [x + 1, x]


@lowers("_CheckInitialized")
def check_initialized(b: Builder, flag: Tensor, *, name: str) -> None:
    b.check(flag, f"the variable {name!r} is read before it is given a value")


@lowers("MutexV2", "MutexLock")
def lock(b: Builder, *_: Tensor) -> Tensor:
    """Calls that use variables run one at a time, so nothing needs locking."""
    return b.constant(True)


@lowers("ConsumeMutexLock")
def unlock(b: Builder, _: Tensor) -> None:
    return None


# These ops are left only for a variable that the host holds.


@lowers("VarHandleOp")
def handle(b: Builder, *, op: Op) -> list[Tensor]:
    return keep(b, op, [], [TensorType(RESOURCE, ())])


@lowers("ReadVariableOp")
def read(b: Builder, handle: Tensor, *, op: Op) -> list[Tensor]:
    maker = handle.value.producer("tf.VarHandleOp")
    shape = maker and maker.attrs.get("shape")
    return keep(b, op, [handle], [TensorType(op.result.type.dtype, shape.dims if shape else None)])


@lowers("AssignVariableOp", "DestroyResourceOp", "VarIsInitializedOp")
def access(b: Builder, *operands: Tensor, op: Op) -> list[Tensor]:
    return keep(b, op, operands, [TensorType(BOOL, ())] * len(op.results))
