"""Each use of a fresh TensorList gets a list of its own."""

from tfkiln.ir import Module
from tfkiln.ir.cloning import Cloner
from tfkiln.tf_opt.passes.devices import set_operand


def replicate_list_initializers(module: Module) -> None:
    for op in [op for op in module.walk() if op.name in ("tf.TensorListReserve", "tf.EmptyTensorList")]:
        uses = [(user, at) for user in op.result.users for at, value in enumerate(user.operands) if value is op.result]
        for user, position in reversed(uses):
            set_operand(user, position, op.block.insert(Cloner().op(op), op).result)
