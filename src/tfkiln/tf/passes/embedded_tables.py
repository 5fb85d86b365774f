"""Puts the contents of each static table into the ops that read it, for a target that lays tables out while compiling.

Such an op is pure and needs no resource, so a model whose initializer only filled tables is left without one.
"""

from tfkiln.ir import Array, Module, Op, OpSpec, TensorType
from tfkiln.ir.dependencies import is_pure
from tfkiln.ir.dtypes import I32, STRING
from tfkiln.ir.specs import register_spec
from tfkiln.passes.simplify.dead_code import remove_dead_code, remove_dead_functions
from tfkiln.tf.emitter import Emitter
from tfkiln.tf.passes.static_tables import sorted_search, tables_by_name

EMBEDDED_LOOKUP = "tf._EmbeddedLookup"
"""(keys, values, wanted, default): the first two are constant vectors, and the keys are strings."""
register_spec(EMBEDDED_LOOKUP, OpSpec(pure=True))


def embed_tables(module: Module) -> None:
    """Comes after `freeze_tables`, which leaves each static table filled by one LookupTableImportV2 of constants."""
    if module.initializer is None:
        return
    initializer = module.functions[module.initializer.function]
    for name, makers in tables_by_name(module).items():
        users = [user for maker in makers for user in maker.result.users]
        writes = [user for user in users if user.name != "tf.LookupTableFindV2"]
        if [(write.name, write.block) for write in writes] != [("tf.LookupTableImportV2", initializer.body)]:
            continue
        keys, values = (operand.constant for operand in writes[0].operands[1:])
        if keys is None or values is None or keys.ndim != 1 or keys.shape != values.shape:
            continue
        if makers[0].name != "tf.HashTableV2" or len(set(keys.flat)) < len(keys):
            continue
        writes[0].erase()
        for find in users:
            if find is not writes[0]:
                _embed(find, name, keys, values)
        for maker in makers:
            maker.erase()
    remove_dead_code(initializer, module)
    if not module.initializer.writes and all(is_pure(op, module) for op in initializer.body.ops()[:-1]):
        module.initializer = None
        remove_dead_functions(module)


def _embed(find: Op, table: str, keys: Array, values: Array) -> None:
    emit, (_, wanted, default) = Emitter.ahead_of(find), find.operands
    if not len(keys):
        shape = emit.value("Shape", [wanted], TensorType(I32))
        find.replace([emit.value("BroadcastTo", [default, shape], TensorType(default.type.dtype))])
    elif wanted.type.dtype == STRING:
        contents = emit.constant(keys, STRING), emit.constant(values, default.type.dtype)
        find.name, find.attrs = EMBEDDED_LOOKUP, {"shared_name": table}
        find.set_operands([*contents, wanted, default])
    else:
        find.replace([sorted_search(find, keys, values)])
