"""The ops by which a compiled loop or branch calls back to the host. `runtime/callbacks.py` answers them."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfkiln.ir import Function, OpSpec, Value
from tfkiln.ir.specs import register_spec

HOST_CALL = "core.host_call"
"""Its first operand is the address to call, and `number` says which call. One that `writes` changes a resource."""
register_spec(HOST_CALL, OpSpec(pure=False))

CALLBACK = "runtime.callback"
"""Takes the strings and handles that some `calls` use, and gives the address at which to call them."""
register_spec(CALLBACK, OpSpec(pure=True))


def is_plain(value: Value) -> bool:
    return value.type.dtype.is_numeric and value.type.dims is not None


@dataclass(frozen=True)
class HostCall:
    """`function` takes `operands` and gives `results`. Those that are not plain never leave the host."""

    function: Function
    operands: Sequence[Value]
    results: Sequence[Value]
