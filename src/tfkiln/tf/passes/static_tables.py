"""Tables that are filled once, from constants or an asset, and then only read.

One that takes integers to numbers becomes a search in sorted constants, which every target can run. Any other is left
in one form, a HashTableV2 filled by LookupTableImportV2 from constants, so that an export needs no files.
"""

from collections.abc import Sequence

import numpy as np

from tfkiln.core import Builder, Tensor
from tfkiln.errors import Error
from tfkiln.ir import Array, Block, Function, Module, Op, Region, TensorType, Value
from tfkiln.ir.cloning import Cloner
from tfkiln.ir.dtypes import BOOL, I32, I64
from tfkiln.tf import vocabulary
from tfkiln.tf.emitter import Emitter
from tfkiln.tf.host_ops.environment import Files
from tfkiln.tf.host_ops.tables import read_vocabulary
from tfkiln.tf.walk import Lowerer

_TABLES = ("tf.HashTableV2", "tf.MutableHashTableV2")
_FILLS = ("tf.LookupTableImportV2", "tf.InitializeTableV2", "tf.InitializeTableFromTextFileV2")
_READS = ("tf.LookupTableFindV2", "tf.LookupTableSizeV2")


def freeze_tables(module: Module) -> None:
    """Read at compile time the contents of each table that is filled once and never changed.

    Calls must be inlined, and identities and loop invariants forwarded.
    """
    if module.initializer is None:
        return
    for makers in tables_by_name(module).values():
        users = [user for maker in makers for user in maker.result.users]
        writes = [user for user in users if user.name not in _READS]
        at_start = module.functions[module.initializer.function].body
        if not writes or not all(write.name in _FILLS and write.block is at_start for write in writes):
            continue
        if makers[0].name != "tf.HashTableV2" and len(writes) > 1:
            continue
        if contents := _contents(writes[0], makers[0], module):
            _freeze(makers, users, writes[0], *contents)


def tables_by_name(module: Module) -> dict[str, list[Op]]:
    """The ops that give a handle to each table."""
    makers: dict[str, list[Op]] = {}
    for op in module.walk():
        if op.name in _TABLES and op.attrs.get("shared_name"):
            makers.setdefault(op.attrs["shared_name"], []).append(op)
    return makers


def _contents(fill: Op, table: Op, module: Module) -> Sequence[Array] | None:
    """The keys and values, if they are known now and do not clash. Whatever is amiss is reported at run time."""
    try:
        arrays = _evaluated(fill.operands[1:])
        if arrays and fill.name == "tf.InitializeTableFromTextFileV2":
            dtypes = table.attrs["key_dtype"], table.attrs["value_dtype"]
            arrays = read_vocabulary(Files(module.assets), arrays[0].item(), vocabulary.attributes(fill), dtypes)
    except Error:
        return None
    if not arrays or arrays[0].shape != arrays[1].shape or not arrays[0].size:
        return None
    keys, values = (array.ravel() for array in arrays)
    places = dict(zip(keys.tolist(), range(len(keys)), strict=True))
    if len(places) == len(keys):
        return keys, values
    if not np.array_equal(values[list(map(places.__getitem__, keys.tolist()))], values):
        return None
    return keys[list(places.values())], values[list(places.values())]


def _evaluated(values: Sequence[Value]) -> list[Array] | None:
    needed, ops = set(values), []
    for op in reversed(values[0].block):
        if needed.intersection(op.results):
            needed.update(op.operands)
            ops.append(op)
    if any(value.op is None or value.op.regions or not value.op.spec.pure for value in needed):
        return None
    block, cloner = Block(), Cloner()
    for op in reversed(ops):
        block.insert(cloner.op(op))
    block.insert(Op("func.return", [cloner[value] for value in values]))
    lowerer = Lowerer(Builder(Function("contents", Region(Block())), eager=True), keep_unknown=True)
    arrays = [x.constant for x in lowerer.block(block) if isinstance(x, Tensor) and x.constant is not None]
    return arrays if len(arrays) == len(values) else None


def _freeze(makers: Sequence[Op], users: Sequence[Op], fill: Op, keys: Array, values: Array) -> None:
    attrs = {name: makers[0].attrs[name] for name in ("shared_name", "key_dtype", "value_dtype")}
    is_arithmetic = attrs["key_dtype"].is_integer and attrs["value_dtype"].is_numeric
    if not is_arithmetic:
        emit = Emitter.ahead_of(fill)
        contents = emit.constant(keys, attrs["key_dtype"]), emit.constant(values, attrs["value_dtype"])
        emit.op("LookupTableImportV2", [fill.operands[0], *contents])
    for user in users:
        if user.name == "tf.LookupTableSizeV2":
            user.replace([Emitter.ahead_of(user).constant(len(keys), I64)])
        elif user.name in _FILLS:
            user.erase()
        elif is_arithmetic:
            user.replace([sorted_search(user, keys, values)])
    for maker in makers:
        maker.name, maker.attrs = "tf.HashTableV2", dict(attrs)
        if not maker.result.users:
            maker.erase()


def sorted_search(find: Op, keys: Array, values: Array) -> Value:
    """What `find` gives, as ops on the constants. The keys are integers."""
    keys, values = np.sort(keys), values[keys.argsort()]
    emit, (_, wanted, default) = Emitter.ahead_of(find), find.operands
    key_type, value_type, integers = TensorType(wanted.type.dtype), TensorType(default.type.dtype), TensorType(I32)
    if int(keys[-1]) - int(keys[0]) == len(keys) - 1:
        first, last = (emit.constant(key, key_type.dtype) for key in keys[[0, -1]])
        nearest = emit.value("Maximum", [emit.value("Minimum", [wanted, last], key_type), first], key_type)
        at = emit.value("Sub", [nearest, first], key_type)
    else:
        row = emit.value("Reshape", [wanted, emit.constant([1, -1])], key_type)
        at = emit.value("LowerBound", [emit.constant(keys[None], key_type.dtype), row], integers)
        at = emit.value("Minimum", [at, emit.constant(len(keys) - 1)], integers)
        at = emit.value("Reshape", [at, emit.value("Shape", [wanted], integers)], integers)
        nearest = emit.value("Gather", [emit.constant(keys, key_type.dtype), at], key_type)
    found = emit.value("Gather", [emit.constant(values, value_type.dtype), at], value_type)
    return emit.value(
        "SelectV2", [emit.value("Equal", [nearest, wanted], TensorType(BOOL)), found, default], value_type
    )
