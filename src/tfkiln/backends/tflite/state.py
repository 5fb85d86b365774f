"""Variables: either LiteRT keeps them between calls, or the caller does."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tfkiln.backends.tflite.vocabulary import tfl
from tfkiln.core import Builder, Tensor
from tfkiln.errors import Error
from tfkiln.ir import Block, DType, Function, Module, Op, Region, Signature, SymbolRef, TensorType, Variable
from tfkiln.ir.dtypes import F16, F32, I16, I32, RESOURCE


def hold_variables(module: Module) -> None:
    """Each entry point reads its variables first and assigns them last, once all its checks have passed."""
    names = dict.fromkeys(name for entry in module.entry_points() for name in (*entry.reads, *entry.writes))
    for entry in module.entry_points():
        _read_and_assign(module.functions[entry.function], entry, module.variables)
    module.signatures = {key: replace(entry, reads=(), writes=()) for key, entry in module.signatures.items()}
    if names:
        _restore(initializer_of(module), [module.variables[name] for name in names])
    if module.initializer:
        module.initializer = replace(module.initializer, reads=(), writes=())


def expose_variables(module: Module) -> None:
    """What a signature reads becomes inputs, and what it writes outputs. One more signature gives the saved values."""
    names = dict.fromkeys(name for entry in module.signatures.values() for name in (*entry.reads, *entry.writes))
    if module.initializer and module.initializer.writes:
        raise Error("this model computes its variables' first values when it is loaded. Leave out --state io.")
    for key, entry in module.signatures.items():
        inputs, outputs = (*entry.inputs, *_exposed(entry.reads)), (*entry.outputs, *_exposed(entry.writes))
        module.signatures[key] = Signature(entry.function, inputs, outputs)
    if names:
        b = Builder(module.add(Function("initial_state", Region(Block()))))
        b.insert("func.return", [_saved(b, module.variables[name]) for name in names])
        module.signatures["initial_state"] = Signature(b.function.name, (), _exposed(names))


def _exposed(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"state/{name}" for name in names)


def _saved(b: Builder, variable: Variable) -> Tensor:
    blank = [dim if isinstance(dim, int) else 0 for dim in variable.type.dims or ()]
    return b.constant(variable.load()) if variable.load else b.zeros(blank, variable.type.dtype)


def initializer_of(module: Module) -> Function:
    if module.initializer is None:
        body = Block()
        body.insert(Op("func.return"))
        module.initializer = Signature(module.add(Function("initialize", Region(body))).name, (), ())
    return module.functions[module.initializer.function]


def call_initializer(module: Module) -> None:
    """LiteRT runs it once, whichever signature is called first."""
    if module.initializer is None:
        return
    initializer = module.functions[module.initializer.function]
    initializer.body.terminator.set_operands(())
    if not any(not op.spec.pure for op in initializer.walk() if op.next):
        del module.functions[initializer.name]
        module.initializer = None
        return
    for name in dict.fromkeys(entry.function for entry in module.signatures.values()):
        body = module.functions[name].body
        body.insert(Op("tfl.call_once", attrs={"session_init_function": SymbolRef(initializer.name)}), body.first)


def _handle(b: Builder, name: str) -> Tensor:
    return b.insert("tfl.var_handle", [], [TensorType(RESOURCE, ())], {"container": "", "shared_name": name})[0]


def _held_as(variable: Variable) -> DType:
    """XNNPACK takes over float variables, and overruns one that grows. It leaves integers alone."""
    dtype = variable.type.dtype
    return dtype if variable.type.is_static else {F32: I32, F16: I16}.get(dtype, dtype)


def _bits_as(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else tfl("bitcast", TensorType(dtype, x.type.dims), x)


def _assign(variable: Variable, x: Tensor) -> None:
    x.builder.insert("tfl.assign_variable", [_handle(x.builder, variable.name), _bits_as(x, _held_as(variable))])


def _read_and_assign(function: Function, entry: Signature, variables: Mapping[str, Variable]) -> None:
    body = function.body
    b = Builder(function, before=body.first)
    for name, argument in zip(entry.reads, body.arguments[len(entry.inputs) :], strict=True):
        held = tfl("read_variable", TensorType(_held_as(variables[name]), argument.type.dims), _handle(b, name))
        argument.replace_uses(_bits_as(held, argument.type.dtype).value)
    del body.arguments[len(entry.inputs) :]
    b = Builder(function, before=body.terminator)
    for name, value in zip(entry.writes, body.yielded[len(entry.outputs) :], strict=True):
        _assign(variables[name], b.wrap(value))
    body.terminator.set_operands(body.yielded[: len(entry.outputs)])


def _restore(initializer: Function, variables: Iterable[Variable]) -> None:
    b = Builder(initializer, before=initializer.body.first)
    for variable in variables:
        _assign(variable, _saved(b, variable))
