"""A model's outline is all that a compiled object needs besides code: its signatures and its mutable variables."""

from collections.abc import Iterator
from typing import Any

from tfkiln.backends.target import Image
from tfkiln.ir import Block, Function, Module, Region, Signature, TensorType, Variable
from tfkiln.ir.dims import symbol
from tfkiln.ir.dtypes import dtype_named


def has_outline(module: Module) -> bool:
    if module.initializer or module.refused or module.assets:
        return False
    is_numeric = all(variable.type.dtype.is_numeric for variable in module.mutable_variables().values())
    return is_numeric and not any(signature.defaults for signature in module.signatures.values())


def outline_of(module: Module) -> Image:
    variables = module.mutable_variables()
    saved = {name: variable.load() for name, variable in variables.items() if variable.load}
    functions = [module.functions[signature.function] for signature in module.signatures.values()]
    header = {
        "signatures": {
            key: [s.function, s.inputs, s.outputs, s.reads, s.writes] for key, s in module.signatures.items()
        },
        "functions": {each.name: [spelling_of(argument.type) for argument in each.arguments] for each in functions},
        "variables": {name: [spelling_of(each.type), each.checkpoint_key] for name, each in variables.items()},
        "saved": {name: spelling_of(TensorType.of(array)) for name, array in saved.items()},
    }
    return Image(header, list(saved.values()))


def outline_from(image: Image) -> Module:
    """A module whose functions are only their arguments."""
    functions = {
        name: Function(name, Region(Block(map(type_spelt, types)))) for name, types in image.header["functions"].items()
    }
    signatures = {
        key: Signature(name, tuple(inputs), tuple(outputs), tuple(reads), tuple(writes))
        for key, (name, inputs, outputs, reads, writes) in image.header["signatures"].items()
    }
    return Module(functions, signatures, {variable.name: variable for variable in _variables(image)})


def _variables(image: Image) -> Iterator[Variable]:
    saved = zip(image.header["saved"].items(), image.arrays, strict=True)
    values = {name: raw.view(dtype_named(dtype).numpy).reshape(shape) for (name, (dtype, shape)), raw in saved}
    for name, (type, checkpoint_key) in image.header["variables"].items():
        variable = Variable(name, type_spelt(type), None, checkpoint_key)
        yield variable.holding(values[name]) if name in values else variable


def spelling_of(type: TensorType) -> list[Any]:
    return [type.dtype.name, type.dims and [dim if isinstance(dim, int) else str(dim) for dim in type.dims]]


def type_spelt(spelling: list[Any]) -> TensorType:
    dtype, sizes = spelling
    dims = None if sizes is None else tuple(size if isinstance(size, int) else symbol(size) for size in sizes)
    return TensorType(dtype_named(dtype), dims)
