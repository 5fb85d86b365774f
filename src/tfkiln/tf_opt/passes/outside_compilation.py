"""Outside compilation in upstream's form: marks on ops, then a host region that talks to its cluster over channels.

The compiler does this job on core, in `passes/partition`, where the host is called back instead.
"""

import itertools
from collections.abc import Callable, Sequence

from tfkiln.errors import Error
from tfkiln.ir import Block, Module, Op, Role, TensorType, Value
from tfkiln.ir.dependencies import functions_named, values_used, with_callees
from tfkiln.ir.dtypes import I64, STRING
from tfkiln.passes.partition.outlining import boundary
from tfkiln.tf.emitter import Emitter, types_of
from tfkiln.tf_opt.passes.devices import ancestors

MARK = "_xla_outside_compilation"
_IGNORED_BY_XLA = ("tf.Assert",)


def mark_for_outside_compilation(module: Module, is_compilable: Callable[[Op], bool]) -> None:
    numbers = itertools.count()
    for cluster in [op for op in module.walk() if op.name == "tf_device.cluster"]:
        may_move = cluster.attrs.get("allow_soft_placement") is True
        for op in cluster.regions[0].block.walk():
            if MARK in op.attrs or not op.name.startswith("tf.") or op.role is Role.TERMINATOR:
                continue
            # A summary is written by the host whether or not placement is soft.
            is_summary = op.kind.startswith("Write") and op.kind.endswith("Summary")
            if is_summary or (may_move and _needs_host(module, op, is_compilable)):
                op.attrs[MARK] = f"auto{next(numbers)}"


def _needs_host(module: Module, op: Op, is_compilable: Callable[[Op], bool]) -> bool:
    def is_foreign(inner: Op) -> bool:
        if inner.name in _IGNORED_BY_XLA or inner.role is Role.TERMINATOR or not inner.name.startswith("tf."):
            return False
        has_strings = any(value.type.dtype == STRING for value in (*values_used(inner), *inner.results))
        return has_strings or not (inner.regions or any(functions_named(inner)) or is_compilable(inner))

    return any(map(is_foreign, with_callees([op], module)))


def extract_outside_compilation(module: Module) -> None:
    channels = itertools.count()
    for cluster in [op for op in module.walk() if op.name == "tf_device.cluster"]:
        runs = [list(run) for on_host, run in itertools.groupby(cluster.blocks[0], _holds_mark) if on_host]
        if runs:
            host = _Host(module, cluster)
            for run in runs:
                host.take(run, f"host_compute_channel_{next(channels)}")
            host.finish()


def _holds_mark(op: Op) -> bool:
    return any(MARK in inner.attrs for inner in op.walk())


class _Host:
    """The region that runs beside a cluster. Values cross over named channels, once each way for a run of ops."""

    def __init__(self, module: Module, cluster: Op) -> None:
        self.cluster = cluster
        self.block = Block()
        self.emit = Emitter(self.block, location=cluster.location)
        self.is_replicated = any(op.name == "tf_device.replicate" for op in ancestors(cluster))
        self.device = "TPU_REPLICATED_HOST_0" if self.is_replicated else _host_device(module)
        self.address = [self.emit.value("_XlaCompileMlirPlaceholderProgramKey", [], TensorType(STRING, (3,)))]
        if self.is_replicated:
            ordinal = self.emit.value("_TPUDeviceOrdinalPlaceholder", [], TensorType(I64, ()), logical_core=0)
            self.address.append(ordinal)
        self.on_host: dict[Value, Value] = {}

    def take(self, run: Sequence[Op], channel: str) -> None:
        device_block = self.cluster.blocks[0]
        inputs, outputs = boundary(run)
        sent = [value for value in inputs if value.block is device_block and value not in self.on_host]
        stays = {inner for op in device_block if not _holds_mark(op) for inner in op.walk()}
        returned = [value for value in outputs if not stays.isdisjoint(value.users)]
        for value in returned:
            if not value.type.dtype.is_numeric:
                raise Error(
                    f"{run[0].location}: a {value.type.dtype} made on the host cannot go back to the device. "
                    f"Give the ops that use it the attribute {MARK} too."
                )
        keys = {"send_key": f"{channel}_args", "recv_key": f"{channel}_retvals"}
        call = Emitter.ahead_of(run[0]).op("_XlaHostComputeMlir", sent, types_of(returned), host_mlir_module="", **keys)
        for value, result in zip(returned, call.results, strict=True):
            for user in stays.intersection(value.users):
                user.replace_operand(value, result)
        received = self._transfer("_XlaRecvAtHost", [], types_of(sent), keys["send_key"])
        self.on_host.update(zip(sent, received, strict=True))
        for op in run:
            self.block.insert(op)
            for inner in op.walk():
                inner.attrs.pop(MARK, None)
                inner.set_operands([self.on_host.get(value, value) for value in inner.operands])
        self._transfer("_XlaSendFromHost", returned, [], keys["recv_key"])

    def _transfer(self, kind: str, values: Sequence[Value], types: Sequence[TensorType], key: str) -> list[Value]:
        if self.is_replicated:
            return self.emit.op(f"{kind}V2", [*values, *self.address], types, key=key).results
        return self.emit.op(kind, [*values, *self.address], types, key=key, device_ordinal=0).results

    def finish(self) -> None:
        self.emit.op("tf_device.return")
        beside, around = Block(), Block()
        Emitter(beside).op("tf_device.launch", [], [], [self.block], device=self.device)
        Emitter(beside).op("tf_device.return")
        cluster = self.cluster
        both = Emitter.ahead_of(cluster).op(
            "tf_device.parallel_execute", [], types_of(cluster.results), [beside, around]
        )
        for result, value in zip(cluster.results, both.results, strict=True):
            result.replace_uses(value)
        around.insert(cluster)
        Emitter(around).op("tf_device.return", cluster.results)


def _host_device(module: Module) -> str:
    hosts = [device for device in module.attrs.get("tf.devices", ()) if ":CPU:" in device]
    return str(hosts[0]) if hosts else "/job:localhost/replica:0/task:0/device:CPU:0"
