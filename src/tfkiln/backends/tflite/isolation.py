"""Makes each region fit to be a subgraph: what it uses from outside is passed in, and its sizes are computed.

What LiteRT's WHILE and IF need of their subgraphs' outputs is seen to here as well.
"""

from tfkiln.backends.tflite.sizes import Sizes
from tfkiln.backends.tflite.vocabulary import copy_of, keep, tfl
from tfkiln.core import Builder
from tfkiln.ir import OPEN, Block, Function, Op, Role, Symbolic, TensorType, Value
from tfkiln.ir.cloning import Cloner
from tfkiln.ir.dependencies import values_used
from tfkiln.ir.dtypes import I64

_ALWAYS_DYNAMIC = ("while", "if", "where", "read_variable")
# The operands whose values decide the shape of an op's result.
_SIZING = {
    **dict.fromkeys(("fill", "transpose_conv"), slice(1)),
    **dict.fromkeys(("reshape", "broadcast_to", "pad", "padv2", "transpose", "topk_v2"), slice(1, 2)),
    **dict.fromkeys(("resize_bilinear", "resize_nearest_neighbor", "strided_slice"), slice(1, None)),
    "range": slice(None),
}


def isolate_regions(function: Function) -> None:
    _Subgraph(function, function.body, None).finish()
    b, end = Builder(function, before=function.body.terminator), function.body.terminator
    end.set_operands(copy_of(b.wrap(x)).value if _keeps_old_memory(x) else x for x in end.operands)


def _keeps_old_memory(output: Value) -> bool:
    """A tensor that is sized as its op runs keeps its memory when it is empty. Python then refuses to fetch it."""
    op, type = output.op, output.type
    if op is None or type.is_static or not type.dtype.is_numeric:
        return False
    return op.kind in _ALWAYS_DYNAMIC or any(x.constant is None for x in op.operands[_SIZING.get(op.kind, slice(0))])


def _is_weight(value: Value) -> bool:
    """Each subgraph declares these for itself, so that a delegate sees them to be constant."""
    op = value.op
    if op and op.name == "tfl.dequantize":
        return op.operands[0].constant is not None
    return op is not None and (op.role is Role.CONSTANT or op.name == "tfl.no_value")


class _Subgraph:
    def __init__(self, function: Function, block: Block, holder: "_ControlFlow | None") -> None:
        self.block = block
        self.holder = holder
        self.b = Builder(function, before=block.first)
        self.sizes = Sizes(self.b, self._borrow)
        self.weights = Cloner()

    def finish(self) -> None:
        self.sizes.learn(self.block.arguments)
        for op in self.block:
            self.b.before, self.b.location = op, op.location
            if self.holder:
                op.set_operands(map(self._local, op.operands))
            if op.name == "core.dims":
                entries, shape, dtype = (op.attrs[name] for name in ("values", "shape", "dtype"))
                op.replace([self.sizes.tensor(entries, shape, dtype).value])
            elif op.name == "core.size":
                self.sizes.bind(op.result.type.shape[0], self.b.wrap(op.operands[0]))
                op.erase()
            else:
                if op.regions:
                    _ControlFlow(op, self).finish()
                self.sizes.learn(op.results)

    def _local(self, value: Value) -> Value:
        assert self.holder is not None
        if value.block is self.block:
            return value
        if value.op and _is_weight(value):
            if value not in self.weights.values:
                for operand in value.op.operands:
                    self._local(operand)
                self.block.insert(self.weights.op(value.op), self.b.before)
            return self.weights[value]
        return self.holder.pass_in(value, self.block)

    def outer(self, value: Value) -> Value:
        return self._local(value) if self.holder else value

    def _borrow(self, symbol: Symbolic) -> Value:
        assert self.holder is not None, f"nothing binds {symbol}"
        return self.holder.pass_in(self.holder.parent.sizes.carrier(symbol), self.block)


class _ControlFlow:
    def __init__(self, op: Op, parent: _Subgraph) -> None:
        self.op = op
        self.parent = parent
        self.is_loop = op.role is Role.LOOP
        self.positions: dict[Value, int] = {}
        self.handed_on: list[Value] = []

    def pass_in(self, value: Value, block: Block) -> Value:
        """The argument of `block` that stands for `value`. A loop hands it on unchanged, which costs no copy."""
        if value not in self.positions:
            self.positions[value] = len(block.arguments)
            self.op.set_operands([*self.op.operands, self.parent.outer(value)])
            arguments = [region.add_argument(value.type) for region in self.op.blocks]
            if self.is_loop:
                self.op.add_result(value.type)
                self.handed_on.append(arguments[1])
        return block.arguments[self.positions[value]]

    def finish(self) -> None:
        op, function = self.op, self.parent.b.function
        for value in values_used(op):
            if not _is_weight(value) and any(user is not op and user.is_inside(op) for user in value.users):
                self.pass_in(value, op.blocks[0])
        for block in op.blocks:
            _Subgraph(function, block, self).finish()
            block.terminator.name = "tfl.yield"
        last = op.blocks[1]
        last.terminator.set_operands([*last.yielded, *self.handed_on])
        for block in op.blocks[self.is_loop :]:
            b = Builder(function, before=block.terminator)
            separate_outputs(b, block, self.is_loop)
            if op.binds or any(result.type.dims is None for result in op.results):
                _make_dynamic(b)
        op.name = f"tfl.{op.kind}"


def separate_outputs(b: Builder, block: Block, is_loop: bool) -> None:
    """A loop's inputs are overwritten one by one, and a branch computes each output straight into its result."""
    settled, outputs = _settled_early(block), list[Value]()
    for index, value in enumerate(block.yielded):
        moves = value.owner is block and value.index != index
        shared = moves if is_loop else value in outputs or value in settled
        outputs.append(copy_of(b.wrap(value)).value if shared else value)
    block.terminator.set_operands(outputs)


def _settled_early(block: Block) -> set[Value]:
    """The values that LiteRT may compute while it prepares, and never again."""
    settled: set[Value] = set()
    for op in block:
        if op.name == "tfl.shape" or (op.kind != "custom" and all(operand in settled for operand in op.operands)):
            settled.update(op.results)
    return settled


def _make_dynamic(b: Builder) -> None:
    """WHILE and IF guess from the first shapes they see whether shapes can change, unless a tensor is dynamic."""
    keep(tfl("where", TensorType(I64, (OPEN, 1)), copy_of(b.constant([True]))))
