"""Reads a file of StableHLO. Each signature becomes one `XlaCallModule` op, between reads and writes of variables."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfkiln.core import Builder
from tfkiln.errors import Error, check_choice
from tfkiln.formats.protos import read_bytes
from tfkiln.ir import (
    OPEN,
    Block,
    Function,
    Location,
    Module,
    Op,
    PartialShape,
    Region,
    Signature,
    TensorType,
    Value,
    Variable,
)
from tfkiln.ir.dims import symbol
from tfkiln.ir.dtypes import RESOURCE
from tfkiln.tf.emitter import Emitter
from tfkiln.tf.stablehlo import Program, calling, program_of


def import_stablehlo(path: Path, signature: str | None) -> Module:
    """In a file that tfkiln did not write, `main` takes `arg_0`, `arg_1` and so on, and gives `output_0` and so on."""
    data = read_bytes(path)
    try:
        program = program_of(data)
    except Error as error:
        raise Error(f"cannot read {path}: {error}") from error
    keys = {
        each.attrs["tfkiln.signature"]: name
        for name, each in program.functions.items()
        if "tfkiln.signature" in each.attrs
    }
    if not keys and "main" not in program.functions:
        raise Error(f"{path} has no function called main. Give that name to the one to run.")
    keys = keys or {"serving_default": "main"}
    if signature is not None:
        check_choice("signature", signature, list(keys))
    module, code = Module(), data.decode(errors="surrogateescape")
    for key in [signature] if signature else keys:
        module.signatures[key] = _add_caller(module, program.functions[keys[key]], code)
    if module.variables and "initializer" in program.functions:
        module.initializer = _add_caller(module, program.functions["initializer"], code)
    if "saved_state" in program.functions:
        _restore(module, program)
    return module


def _add_caller(module: Module, callee: Function, code: str) -> Signature:
    body, taken, given = Block(), calling.notes_on(callee, callee.arguments), calling.notes_on(callee, callee.results)
    emit, inputs, operands = Emitter(body, location=Location(callee.name, "XlaCallModule")), list[str](), []
    for place in calling.fed_places(callee, ()):
        type, notes = callee.arguments[place].type, taken[place]
        if "tfkiln.variable" in notes:
            handle = _handle(module, emit, notes["tfkiln.variable"], type)
            operands.append(emit.value("ReadVariableOp", [handle], type, dtype=type.dtype))
        else:
            inputs.append(notes.get("tfkiln.input", f"arg_{len(inputs)}"))
            operands.append(body.add_argument(_with_named_sizes(type, notes)))
    places = calling.given_places(callee)
    types = [callee.results[place].type for place in places]
    attrs = {"Tin": tuple(x.type.dtype for x in operands), "Tout": tuple(type.dtype for type in types)}
    call = emit.op("XlaCallModule", operands, types, module=code, **attrs, **{calling.CALLEE: callee.name})
    outputs: dict[str, Value] = {}
    for place, result in zip(places, call.results, strict=True):
        if name := given[place].get("tfkiln.variable"):
            emit.op("AssignVariableOp", [_handle(module, emit, name, result.type), result], dtype=result.type.dtype)
        else:
            outputs[given[place].get("tfkiln.output", f"output_{len(outputs)}")] = result
    body.insert(Op("func.return", outputs.values()))
    return Signature(module.add(Function(callee.name, Region(body))).name, tuple(inputs), tuple(outputs))


def _with_named_sizes(type: TensorType, notes: Mapping[str, Any]) -> TensorType:
    names = dict(enumerate(calling.stated_sizes(notes)))
    dims = (
        symbol(names[axis]) if dim == OPEN and re.fullmatch(r"[A-Za-z]\w*", names.get(axis, ""), re.ASCII) else dim
        for axis, dim in enumerate(type.shape)
    )
    return TensorType(type.dtype, tuple(dims))


def _handle(module: Module, emit: Emitter, name: str, type: TensorType) -> Value:
    declared = module.variables.setdefault(name, Variable(name, type)).type
    attrs = {"shared_name": name, "container": "", "dtype": declared.dtype, "shape": PartialShape(declared.dims)}
    return emit.value("VarHandleOp", [], TensorType(RESOURCE, ()), **attrs)


def _restore(module: Module, program: Program) -> None:
    """The function `saved_state` gives each variable's saved value as a constant."""
    saved, b = program.functions["saved_state"], Builder(Function("saved", Region(Block())), eager=True)
    values = calling.call_module(b, program, saved.name, (), [])
    for value, notes in zip(values, calling.notes_on(saved, saved.results), strict=False):
        if (name := notes.get("tfkiln.variable")) in module.variables and value.constant is not None:
            module.variables[name] = module.variables[name].holding(value.constant)
