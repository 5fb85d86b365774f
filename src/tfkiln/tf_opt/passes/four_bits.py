"""An int8 constant whose values all fit four bits is stored in four, where LiteRT takes that."""

import numpy as np

from tfkiln.ir import Module, TensorType
from tfkiln.ir.dtypes import I4, I8

# The operand of each op that LiteRT takes in four bits.
_TAKES_INT4 = {
    "tfl.fully_connected": 1,
    "tfl.conv_2d": 1,
    "tfl.depthwise_conv_2d": 1,
    "tfl.embedding_lookup": 1,
    "tfl.gather": 0,
}


def reduce_type_precision(module: Module) -> None:
    for op in module.walk():
        if op.name not in ("arith.constant", "tf.Const", "tfl.pseudo_const") or op.result.type.dtype != I8:
            continue
        array, value = op.attrs["value"], op.result
        uses = [(user.name, at) for user in value.users for at, operand in enumerate(user.operands) if operand is value]
        fits = isinstance(array, np.ndarray) and np.all((array >= I4.lowest) & (array <= I4.highest))
        if fits and all(_TAKES_INT4.get(name) == at for name, at in uses):
            op.attrs["value"], value.type = array.astype(I4.numpy), TensorType(I4, value.type.dims)
