"""The shapes of a model's inputs: those that the user gives, and names for the sizes that stay open."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tfkiln.errors import Error, did_you_mean
from tfkiln.ir import OPEN, Dim, Module, Shape, TensorType
from tfkiln.ir.dims import ATOM_FUNCTIONS, symbol

ShapeSpec: TypeAlias = str | Sequence[int | str | None]
"""As "batch,time,3" or ["batch", None, 3]. `?`, -1 and None leave a size open; "" is a scalar."""


def name_sizes(module: Module, shapes: Mapping[str, ShapeSpec]) -> None:
    known = {name for signature in module.signatures.values() for name in signature.inputs}
    for name in shapes.keys() - known:
        raise Error(f"there is no input {name!r} to give a shape.{did_you_mean(name, known)} Inputs: {sorted(known)}.")
    given = {name: parse_shape(name, spec) for name, spec in shapes.items()}
    for signature in module.signatures.values():
        taken = {str(dim) for shape in given.values() for dim in shape}
        for name, argument in zip(signature.inputs, module.functions[signature.function].arguments, strict=False):
            dims = _refined(name, argument.type.dims, given[name]) if name in given else argument.type.dims
            if (dims is not None and dims != argument.type.dims) or OPEN in (dims or ()):
                named = (_unused(name, axis, taken) if dim == OPEN else dim for axis, dim in enumerate(dims or ()))
                argument.type = TensorType(argument.type.dtype, tuple(named))


def parse_shape(name: str, spec: ShapeSpec) -> Shape:
    words = [word.strip() for word in spec.strip("[]() ").split(",")] if isinstance(spec, str) else map(str, spec)
    return tuple(_parse_size(name, word) for word in words if word)


def _parse_size(name: str, word: str) -> Dim:
    if word in ("?", "-1", "None"):
        return OPEN
    if re.fullmatch(r"[0-9]+", word):
        return int(word)
    if re.fullmatch(r"[A-Za-z]\w*", word, re.ASCII) and word not in ATOM_FUNCTIONS:
        return symbol(word)
    raise Error(f"{word!r} in the shape of {name!r} is not a size. Write numbers, names and ?, as in batch,?,3.")


def _refined(name: str, declared: Shape | None, given: Shape) -> Shape:
    if declared is None:
        return given
    pairs = list(zip(declared, given, strict=False))
    if len(declared) != len(given) or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        raise Error(f"{name!r} has shape {list(declared)}, which cannot be {list(given)}. Only open sizes can be set.")
    return tuple(ours if isinstance(ours, int) or theirs == OPEN else theirs for ours, theirs in pairs)


def _unused(name: str, axis: int, taken: set[str]) -> Dim:
    stem = re.sub(r"\W", "_", name.removesuffix(":0"), flags=re.ASCII)
    text = f"{stem if stem[:1].isalpha() else 'x' + stem}_{axis}"
    while text in taken:
        text += "_"
    taken.add(text)
    return symbol(text)
