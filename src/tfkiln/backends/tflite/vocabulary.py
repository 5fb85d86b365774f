"""The `tfl.*` ops: one for each builtin operator, with its options as attributes, and a few that write nothing.

`tfl.pseudo_const` is a constant, `tfl.no_value` an operand left out, and `tfl.custom` an op that is not built in.
`tfl.keep` holds on to values that are computed only for their effect. `tfl.copy_state` is a BROADCAST_TO
that keeps its place, since the fused LSTM overwrites its state.
"""

from collections.abc import Sequence
from typing import Any

from tfkiln.core import Builder, Tensor
from tfkiln.formats.flatbuffer_tflite import BUILTINS
from tfkiln.ir import BareType, Dim, OpSpec, Role, TensorType
from tfkiln.ir.dtypes import I32, opaque_dtype
from tfkiln.ir.specs import register_spec

NONE = BareType(opaque_dtype("none"))
UNFUSED = {"fused_activation_function": "NONE"}
"""The options of an op that could apply an activation, and applies none."""

EFFECTS = (
    "assign_variable",
    "call_once",
    "copy_state",
    "custom",
    "hashtable_find",
    "hashtable_import",
    "hashtable_size",
    "if",
    "multinomial",
    "random_standard_normal",
    "random_uniform",
    "read_variable",
    "unidirectional_sequence_lstm",
    "while",
)

for _kind in (*BUILTINS, "no_value"):
    register_spec(f"tfl.{_kind}", OpSpec(pure=_kind not in EFFECTS))
register_spec("tfl.pseudo_const", OpSpec(pure=True, role=Role.CONSTANT))
register_spec("tfl.yield", OpSpec(pure=False, role=Role.TERMINATOR))


def tfl(kind: str, result: TensorType, /, *operands: Tensor, **options: Any) -> Tensor:
    (tensor,) = operands[0].builder.insert(f"tfl.{kind}", operands, [result], options)
    return tensor


def no_value(b: Builder) -> Tensor:
    return b.insert("tfl.no_value", [], [NONE])[0]


def keep(*tensors: Tensor) -> None:
    tensors[0].builder.insert("tfl.keep", tensors)


def copy_of(x: Tensor) -> Tensor:
    """A tensor with memory of its own, which LiteRT fills when it is invoked and not when it prepares."""
    return tfl("bitcast", x.type, x)


def indices(*shape: Dim) -> TensorType:
    return TensorType(I32, shape)


def vector(b: Builder, entries: Sequence[Any]) -> Tensor:
    """Axes, sizes or paddings, as an operand."""
    return b.from_dims(list(entries))
