"""A model's layers, for `inspect`. A layer is the ops that share a name scope."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from tfkiln import pipeline
from tfkiln.analysis.work import operations_of
from tfkiln.errors import Error
from tfkiln.ir import OPEN, Module, Op, Role, TensorType
from tfkiln.ir.dims import symbols_of


def described(type: TensorType) -> dict[str, Any]:
    """A size that depends on data has no name that would mean anything to the user."""
    sizes = type.dims and [
        OPEN if any(name[0] == "_" for name in getattr(dim, "symbols", ())) else dim for dim in type.dims
    ]
    shape = None if sizes is None else [dim if isinstance(dim, int) else str(dim) for dim in sizes]
    return {"dtype": type.dtype.name, "shape": shape}


def counts(ops: Iterable[Op]) -> dict[str, int]:
    return dict(Counter(op.kind.removesuffix("Region") for op in ops if _computes(op)).most_common())


def _computes(op: Op) -> bool:
    return op.role not in (Role.TERMINATOR, Role.CONSTANT)


def _scope(op: Op) -> str:
    return op.location.layer.rpartition("/")[0] or str(op.location)


def layers(prepared: Module, name: str, bounds: Mapping[str, int]) -> list[dict[str, Any]]:
    """Those of the function `name`, each with those that feed it.

    Arithmetic is for one iteration of any loop, with unbounded sizes at 1.
    """
    scopes = {op: _scope(op) for op in prepared.functions[name].walk() if _computes(op)}
    members: defaultdict[str, list[Op]] = defaultdict(list)
    for op, scope in scopes.items():
        members[scope].append(op)
    results, operations = _lowered_facts(prepared, name, bounds)
    return [
        {
            "name": scope,
            "ops": counts(ops),
            "after": sorted({scopes[x.op] for op in ops for x in op.operands if x.op and x.op in scopes} - {scope}),
            "result": described(results[scope]) if scope in results else None,
            "parameters": _parameters(ops),
            "operations": int(operations[scope]),
        }
        for scope, ops in members.items()
    ]


def _parameters(ops: Iterable[Op]) -> int:
    """The elements of the constant arrays of floats that the ops read."""
    floats = {x for op in ops for x in op.operands if x.type.dtype.is_float}
    return sum(array.size for x in floats if (array := x.constant) is not None and array.ndim)


def _lowered_facts(
    prepared: Module, name: str, bounds: Mapping[str, int]
) -> tuple[dict[str, TensorType], defaultdict[str, float]]:
    """Each layer's last result and its arithmetic, before optimisation has folded layers into each other."""
    results, operations = {}, defaultdict[str, float](float)
    with suppress(Error):
        for op in filter(_computes, pipeline.lower_one(prepared, name).walk()):
            if op.results and op.results[0].type.dims is not None:
                results[_scope(op)] = op.results[0].type
                names = symbols_of(dim for x in (*op.operands, *op.results) for dim in x.type.dims or ())
                operations[_scope(op)] += operations_of(op, {name: bounds.get(name, 1) for name in names})
    return results, operations
