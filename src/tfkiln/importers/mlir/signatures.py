"""The signatures and variables of a module in TensorFlow's dialects."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfkiln.errors import Error
from tfkiln.importers.tensorflow.references import ANONYMOUS
from tfkiln.ir import (
    Block,
    Function,
    Module,
    Op,
    PartialShape,
    Region,
    Signature,
    SymbolRef,
    TensorType,
    Value,
    Variable,
)
from tfkiln.ir.dependencies import functions_named
from tfkiln.ir.dtypes import STRING
from tfkiln.ir.text.literals import GLOBALS
from tfkiln.ir.text.printer import function_types
from tfkiln.tf.assets import path_constant
from tfkiln.tf.emitter import Emitter

_BOUND, _EXPORTED = "tf_saved_model.bound_input", "tf_saved_model.exported_names"


def find_signatures(module: Module, folder: Path) -> None:
    """Signatures are the exported functions, or else those marked as entries, or else the public ones that nothing
    calls.
    """
    top_level: list[Op] = list(module.attrs.get(GLOBALS, ()))
    symbols = {op.attrs["sym_name"]: op for op in top_level if "sym_name" in op.attrs}
    defined = [function for function in module.functions.values() if function.region.blocks]
    for function in defined:
        _bind_inputs(module, function, symbols, folder)
    _declare_variables(module)
    starters = [name for op in top_level if op.kind == "session_initializer" for name in functions_named(op)]
    if starters:
        _add_initializer(module, starters)
    called = {name for op in module.walk() for name in functions_named(op)}
    public = [f for f in defined if f.attrs.get("sym_visibility", "public") == "public" and f.name not in starters]
    entries = (
        [function for function in public if _EXPORTED in function.attrs]
        or [function for function in public if "tf.entry_function" in function.attrs]
        or [function for function in public if function.name not in called]
    )
    for function in entries:
        for key in function.attrs.get(_EXPORTED) or ["serving_default" if function.name == "main" else function.name]:
            module.signatures[key] = _signature(function)


def _signature(function: Function) -> Signature:
    entry, (inputs, outputs) = function.attrs.get("tf.entry_function", {}), function_types(function)
    return Signature(
        function.name,
        _names(function.attrs.get("arg_attrs", ()), entry.get("inputs", ""), len(inputs), "arg"),
        _names(function.attrs.get("res_attrs", ()), entry.get("outputs", ""), len(outputs), "output_"),
    )


def _names(attrs: Sequence[Mapping[str, Any]], listed: str, count: int, stem: str) -> tuple[str, ...]:
    paths = (extra.get("tf_saved_model.index_path", ()) for extra in attrs)
    by_path = ["/".join(map(str, path)) if any(isinstance(step, str) for step in path) else "" for path in paths]
    for names in (by_path, listed.split(",")):
        if len(set(names) - {""}) == len(names) == count:
            return tuple(names)
    return tuple(f"{stem}{index}" for index in range(count))


def _bind_inputs(module: Module, function: Function, symbols: Mapping[str, Op], folder: Path) -> None:
    """Replace each argument that stands for a global tensor or an asset with an op that gives it."""
    pairs = list(zip(function.arguments, function.attrs.get("arg_attrs", ()), strict=False))
    emit = Emitter(function.body, function.body.first)
    for argument, attrs in pairs:
        if _BOUND in attrs:
            name = attrs[_BOUND].name
            if name not in symbols:
                raise Error(f"an argument of @{function.name} is bound to @{name}, which the module does not define.")
            argument.replace_uses(_bound_value(module, emit, symbols[name], argument.type, folder))
            function.arguments.remove(argument)
    if pairs:
        function.attrs["arg_attrs"] = tuple(attrs for _, attrs in pairs if _BOUND not in attrs)


def _bound_value(module: Module, emit: Emitter, symbol: Op, type: TensorType, folder: Path) -> Value:
    if symbol.kind == "asset":
        relative = Path(symbol.attrs["filename"])
        if relative.anchor or ".." in relative.parts:
            raise Error(f"the asset {relative} is outside the module's folder. Move it there, and name it from there.")
        path = folder.absolute() / relative
        if path not in module.assets:
            module.assets.append(path)
        return emit.constant(path_constant(path), STRING)
    name, held, value = symbol.attrs["sym_name"], symbol.attrs["type"], symbol.attrs.get("value")
    if value is not None and not isinstance(value, np.ndarray):
        raise Error(f"the value of @{name} is left out of the file. Print the module again without eliding constants.")
    module.variables[name] = Variable(name, held, None if value is None else lambda: value)
    return emit.value("VarHandleOp", [], type, shared_name=name, dtype=held.dtype, shape=PartialShape(held.dims))


def _declare_variables(module: Module) -> None:
    """MLIR keeps what a handle holds in its type, where a GraphDef has attributes."""
    for op in module.walk():
        if op.name in ("tf.VarHandleOp", "tf.MlirLocalVarOp") and op.result.type.dtype.subtypes:
            held = op.result.type.dtype.subtypes[0]
            name = "/".join(filter(None, (op.attrs.get("container"), op.attrs.get("shared_name")))) or str(op.location)
            if op.name == "tf.MlirLocalVarOp" or op.attrs.get("shared_name") == ANONYMOUS:
                name = f"{op.location}_{len(module.variables)}"  # Several may have one location.
            op.name = "tf.VarHandleOp"
            op.attrs |= {"container": "", "shared_name": name, "dtype": held.dtype, "shape": PartialShape(held.dims)}
            module.variables.setdefault(name, Variable(name, held))


def _add_initializer(module: Module, names: Sequence[str]) -> None:
    emit = Emitter(Block())
    for name in names:
        emit.op("func.call", callee=SymbolRef(name))
    emit.op("func.return")
    module.initializer = Signature(module.add(Function("__initializer", Region(emit.block))).name, (), ())
