"""Inputs from the host are copied to a TPU in the layout that its compiler picks."""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from tfkiln.errors import Error
from tfkiln.ir import OPEN, Function, Module, Op, TensorType, Value
from tfkiln.ir.dtypes import I64
from tfkiln.tf.emitter import Emitter
from tfkiln.tf.passes.replicas import replica_slots
from tfkiln.tf_opt.passes.devices import ancestors, device_of, is_cpu, replicate_of, set_operand

# The fields of TPUCompileMetadataProto that matter here. The others are kept as unknown fields.
_METADATA = """
name: "tpu_metadata.proto"
message_type { name: "Metadata" field { name: "args" number: 1 label: LABEL_REPEATED type_name: "Arg" } }
message_type { name: "Arg"
  field { name: "sharding" number: 4 label: LABEL_OPTIONAL type_name: "Sharding" }
  field { name: "unrestricted_layout" number: 9 label: LABEL_OPTIONAL type: TYPE_BOOL } }
message_type { name: "Sharding"
  field { name: "type" number: 1 label: LABEL_OPTIONAL type: TYPE_INT32 }
  field { name: "cores" number: 4 label: LABEL_REPEATED type: TYPE_INT64 options { packed: true } } }
"""
_ON_ONE_CORE = 1


def use_dynamic_layouts(module: Module) -> None:
    for function in module.functions.values():
        for op in list(function.walk()):
            if op.name in ("tf.TPUExecute", "tf.TPUExecuteAndUpdateVariables") and (launch := _launch_of(op)):
                program = op.operands[-1]
                compiled = program.producer("tf_device.launch")
                source = compiled and compiled.regions[0].block.yielded[program.index]
                if source and source.producer("tf._TPUCompileMlir") and program.sole_user is op:
                    _relayout_inputs(function, op, launch, source)


def _launch_of(op: Op) -> Op | None:
    holder = op.block.op
    return holder if holder and holder.name == "tf_device.launch" and len(op.block.ops()) == 2 else None


def _relayout_inputs(function: Function, execute: Op, launch: Op, compiled: Value) -> None:
    *inputs, program = execute.operands
    replicate = next((op for op in ancestors(launch) if op.name == "tf_device.replicate"), None)
    device = launch.attrs["device"]
    for index, value in enumerate(inputs):
        if replicate is None:
            user, slots, devices = execute, range(index, index + 1), [device]
        elif replicate_of(value) is replicate and value.sole_user is execute:
            user, slots = replicate, replica_slots(replicate, value)
            devices = replicate.attrs.get("devices", {}).get(device, [device] * len(slots))
        else:
            continue
        if not all(_comes_from_host_iterator(function, user.operands[slot]) for slot in slots):
            continue
        assert program.op is not None
        layout = Emitter.behind(program.op).value(
            "TPUGetLayoutOp", [program], TensorType(I64, (OPEN,)), index=index, is_output=False
        )
        for slot, target in zip(slots, devices, strict=False):
            source = user.operands[slot]
            emit = Emitter.ahead_of(replicate or launch)
            set_operand(user, slot, emit.value("TPUCopyWithLayout", [source, layout], source.type, device=target))
        _free_layout(compiled, index)


def _comes_from_host_iterator(function: Function, value: Value) -> bool:
    next_element = value.producer("tf.IteratorGetNext")
    if next_element is None or not is_cpu(device_of(value, function)):
        return False
    (iterator,) = next_element.operands
    while identity := iterator.producer("tf.Identity", "tf.IdentityN"):
        iterator = identity.operands[iterator.index]
    return is_cpu(device_of(iterator, function))


def _free_layout(program: Value, index: int) -> None:
    """Tell the compiler that it may choose the layout of one input of this core's program."""
    assert program.op is not None
    attrs, core = program.op.attrs, program.index - 1
    try:
        metadata = _metadata_class().FromString(attrs["metadata"].encode("utf-8", "surrogateescape"))
    except DecodeError:
        raise Error(f"{program.op.location}: `metadata` is not a TPUCompileMetadataProto.") from None
    on_core = [arg for arg in metadata.args if arg.sharding.type != _ON_ONE_CORE or core in arg.sharding.cores]
    for argument in on_core[index : index + 1]:
        argument.unrestricted_layout = True
    attrs["metadata"] = metadata.SerializeToString().decode("utf-8", "surrogateescape")


@cache
def _metadata_class() -> Any:
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_METADATA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Metadata"))
