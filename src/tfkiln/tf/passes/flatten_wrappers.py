"""Replaces the ops that only say where or when their bodies run with those bodies, so that one machine can run them."""

from collections.abc import Sequence

from tfkiln.errors import UnsupportedError
from tfkiln.ir import Block, Function, Module, Op, Value
from tfkiln.ir.text.forms.tensorflow import CONTROL, TFL_CONTROL
from tfkiln.tf.passes.replicas import expand_replicate
from tfkiln.tf.vocabulary import WRAPPERS

_SPLICED = (*WRAPPERS, "tfl.control_node")
_ONLY_ADDRESS = ("tf._XlaCompileMlirPlaceholderProgramKey", "tf._TPUDeviceOrdinalPlaceholder", "tf.TPUGetLayoutOp")


def flatten_wrappers(module: Module, function: Function) -> None:
    """Flatten one function.

    Its executor graphs must have no Switch or Merge, and their islands run in the order written.
    """
    for graph in [op for op in function.walk() if op.name == "tf_executor.graph"]:
        _prune(graph.regions[0].block)
    for op in list(function.walk()):
        op.set_operands([value for value in op.operands if value.type not in (CONTROL, TFL_CONTROL)])
    for op in [op for block in function.region.blocks for op in block.walk_inner_first()]:
        if op.name == "tf_device.parallel_execute":
            _meet_host(op)
        if op.name in _SPLICED:
            _splice(op)
        elif op.name == "tf_device.replicate":
            _drop_addresses(op.regions[0].block)
            expand_replicate(module, op)
        elif op.name in ("tf_device.cluster_func", "tf_device.launch_func"):
            op.name, op.attrs = "func.call", {"callee": op.attrs["func"]}
        elif op.name == "tf.TPUCopyWithLayout":
            op.replace(op.operands[:1])
        elif op.name == "tf_executor.ControlTrigger":
            op.erase()
    for block in function.region.blocks:
        _drop_addresses(block)


def _prune(graph: Block) -> None:
    """A graph runs only what leads to its fetch."""
    for op in reversed(graph.ops()[:-1]):
        if op.results and not any(result.users for result in op.results):
            op.erase()


def _drop_addresses(block: Block) -> None:
    for op in block.walk():
        if op.name in _ONLY_ADDRESS and not op.result.users:
            op.erase()


def _splice(wrapper: Op) -> None:
    yielded: list[Value] = []
    for block in wrapper.blocks:
        for op in block.ops()[:-1]:
            wrapper.block.insert(op, wrapper)
        yielded += block.yielded
    _forward(wrapper.results, yielded)
    wrapper.erase()


def _forward(old: Sequence[Value], new: Sequence[Value]) -> None:
    for result, value in zip(old, new, strict=False):
        result.replace_uses(value)


def _meet_host(parallel: Op) -> None:
    """Move what the host does between receiving and sending to the place where the device waits for it."""
    ops = list(parallel.walk())
    transfers = {op.attrs["key"]: op for op in ops if op.kind.startswith(("_XlaRecvAtHost", "_XlaSendFromHost"))}
    for call in (op for op in ops if op.name == "tf._XlaHostComputeMlir"):
        receive, send = (transfers.get(call.attrs[key]) for key in ("send_key", "recv_key"))
        if not receive or not send or receive.block is not send.block or receive.block.op is not parallel:
            raise UnsupportedError(
                f"{call.location}: the host's side of this transfer is not one straight run of ops.",
                "Load the module as it was before outside compilation was extracted.",
            )
        _forward(receive.results, call.operands)
        while receive.next and receive.next is not send:
            call.block.insert(receive.next, call)
        _forward(call.results, send.operands)
        for op in (call, send, receive):
            op.erase()
