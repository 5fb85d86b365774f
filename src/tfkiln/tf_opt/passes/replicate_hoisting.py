"""Work that is the same for every replica moves ahead of its `tf_device.replicate`."""

from tfkiln.ir import Module, Op, Role, Value
from tfkiln.ir.dependencies import is_pure, values_used
from tfkiln.ir.dtypes import RESOURCE
from tfkiln.ir.specs import OPAQUE
from tfkiln.tf.emitter import Emitter
from tfkiln.tf.passes.replicas import COLLECTIVES, replica_input
from tfkiln.tf_opt.passes.devices import ancestors, device_of, is_cpu, replicate_of

_DIFFER_BY_REPLICA = (*COLLECTIVES, "_TPUDeviceOrdinalPlaceholder")


def hoist_replicate_invariants(module: Module) -> None:
    for replicate in [op for op in module.walk() if op.name == "tf_device.replicate"]:
        body = replicate.regions[0].block
        for op in body.walk():
            if op.name == "tf.Shape" and not any(_is_on_replica(holder, replicate) for holder in (op, *ancestors(op))):
                _measure_first_replica(op, replicate)
        for op in body.ops()[:-1]:
            is_local = any(_is_inside(value, replicate) for value in values_used(op))
            if not is_local and not any(_must_stay(inner, replicate, module) for inner in op.walk()):
                replicate.block.insert(op, replicate)


def hoist_broadcast_reads(module: Module) -> None:
    for function in module.functions.values():
        for replicate in [op for op in function.walk() if op.name == "tf_device.replicate"]:
            if _may_write_variables(replicate):
                continue
            for op in replicate.regions[0].block:
                if op.name == "tf.ReadVariableOp":
                    (handle,) = op.operands
                    if not _is_inside(handle, replicate) and is_cpu(device_of(handle, function)):
                        replicate.block.insert(op, replicate)


def _is_inside(value: Value, replicate: Op) -> bool:
    return value.block.op is replicate


def _is_on_replica(op: Op, replicate: Op) -> bool:
    return op.attrs.get("device") in replicate.attrs.get("devices", {})


def _must_stay(op: Op, replicate: Op, module: Module) -> bool:
    if op.kind in _DIFFER_BY_REPLICA or _is_on_replica(op, replicate):
        return True
    if op.name == "tf.VariableShape":
        return False
    return op.spec is not OPAQUE and op.role is not Role.TERMINATOR and not op.regions and not is_pure(op, module)


def _may_write_variables(replicate: Op) -> bool:
    """Any handle may be an alias of any other, and one replica's write comes before the next one's read."""
    readers = ("tf.ReadVariableOp", "tf.VariableShape", "tf.ResourceGather", "tf.Identity")
    return any(
        op.name not in readers and any(value.type.dtype == RESOURCE for value in op.operands)
        for op in replicate.regions[0].block.walk()
    )


def _measure_first_replica(shape: Op, replicate: Op) -> None:
    """Replicas' inputs have one shape, so the first one's serves for all."""
    (measured,) = shape.operands
    if replicate_of(measured) is replicate:
        shape.set_operands([replica_input(replicate, measured, 0)])
    elif (read := measured.producer("tf.ReadVariableOp")) and replicate_of(read.operands[0]) is replicate:
        handle = read.operands[0]
        if all(user.name != "tf.AssignVariableOp" for user in handle.users):
            first = replica_input(replicate, handle, 0)
            shape.replace([Emitter.ahead_of(shape).value("VariableShape", [first], shape.result.type)])
