"""Lookup tables of strings, as the HASHTABLE builtins. Those go only from strings to int64, and back."""

import numpy as np

from tfkiln import core
from tfkiln.backends.tflite.vocabulary import tfl
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Array, DType, Function, Module, Op, TensorType
from tfkiln.ir.dtypes import I64, RESOURCE, STRING
from tfkiln.rewrite.rules import fitted


def convert_tables(module: Module) -> None:
    """Those that the initializer fills from constants, and that nothing changes afterwards."""
    uses: dict[str, list[tuple[Function, Op]]] = {}
    for function in module.functions.values():
        for handle in function.walk():
            if handle.name == "tf.HashTableV2":
                uses.setdefault(handle.attrs["shared_name"], []).extend((function, op) for op in handle.result.users)
    for number, pairs in enumerate(uses.values()):
        fills = [op for _, op in pairs if op.name != "tf.LookupTableFindV2"]
        if [op.name for op in fills] != ["tf.LookupTableImportV2"]:
            continue
        keys, values = (operand.constant for operand in fills[0].operands[1:])
        if keys is None or values is None or not (keys.dtype.hasobject or values.dtype.hasobject):
            continue
        if all(op.operands[1].type.dims is not None for _, op in pairs):
            for function, op in pairs:
                _convert(Builder(function, before=op), op, number, keys, values)


def _convert(b: Builder, op: Op, number: int, keys: Array, values: Array) -> None:
    """A string key maps to its row among the values, which can then have any dtype."""
    handle, by_string = op.operands[0].op, keys.dtype == object
    table = _hashtable(b, number, *((STRING, I64) if by_string else (I64, STRING)))
    if op.name == "tf.LookupTableImportV2":
        contents = (keys, np.arange(len(keys), dtype=np.int64)) if by_string else (keys.astype(np.int64), values)
        b.insert("tfl.hashtable_import", [table, *(b.emit("constant", value=array) for array in contents)])
        op.erase()
    else:
        _, wanted, default = b.operands(op)
        if by_string:
            rows = tfl("hashtable_find", TensorType(I64, wanted.shape), table, wanted, b.constant([len(keys)], I64))
            found = core.gather(core.concat([b.constant(values), core.reshape(default, [1])], 0), rows)
        else:
            operands = table, wanted.astype(I64), core.reshape(default, [1])
            found = tfl("hashtable_find", TensorType(STRING, wanted.shape), *operands)
        op.replace(fitted(op, [found]))
    if handle and not handle.result.users:
        handle.erase()


def _hashtable(b: Builder, number: int, keys: DType, values: DType) -> Tensor:
    options = {"table_id": number, "key_dtype": keys.name, "value_dtype": values.name}
    return b.insert("tfl.hashtable", [], [TensorType(RESOURCE, (1,))], options)[0]
