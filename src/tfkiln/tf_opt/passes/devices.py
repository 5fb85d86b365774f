"""What the passes over `tf_device` ops share: where an op runs and what surrounds it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tfkiln.ir import Function, Op, Value


def argument_attrs(function: Function, index: int) -> Mapping[str, Any]:
    listed: Sequence[Mapping[str, Any]] = function.attrs.get("arg_attrs", ())
    return listed[index] if index < len(listed) else {}


def device_of(value: Value, function: Function) -> str | None:
    """Where a value is made: empty if that is not said, and None for a region's argument, which may move."""
    if value.op:
        return str(value.op.attrs.get("device", ""))
    return str(argument_attrs(function, value.index).get("tf.device", "")) if value.block is function.body else None


def is_cpu(device: str | None) -> bool:
    return "CPU:" in (device or "").upper()


def ancestors(op: Op) -> Iterator[Op]:
    """The ops around `op`, from the inside out."""
    while op.block.op:
        op = op.block.op
        yield op


def replicate_of(value: Value) -> Op | None:
    """The `tf_device.replicate` whose argument `value` is, if it is one."""
    holder = None if value.op else value.block.op
    return holder if holder and holder.name == "tf_device.replicate" else None


def set_operand(op: Op, position: int, value: Value) -> None:
    op.set_operands([*op.operands[:position], value, *op.operands[position + 1 :]])
