"""The op by which a compiled loop or branch calls back to the host."""

from tfkiln.ir import OpSpec
from tfkiln.ir.specs import register_spec

HOST_CALL = "core.host_call"
"""Its first operand is the address to call, and `number` says which call. One that `writes` changes a resource."""
register_spec(HOST_CALL, OpSpec(pure=False))
