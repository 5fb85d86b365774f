"""Keeps a model's native code and packed weights on disk, so that a new process need not read or compile the model.

One entry has the model's outline: its signatures, and its mutable variables as they were saved. Each signature that
compiles whole has another. An entry that is damaged or out of date counts as absent.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tfkiln.backends.native.executable import Program, load
from tfkiln.backends.native.toolchain import Toolchain, digest, is_intact
from tfkiln.ir import Array, Block, Function, Module, Region, Signature, TensorType, Variable
from tfkiln.ir.dims import symbol
from tfkiln.ir.dtypes import dtype_named
from tfkiln.runtime.cache_entries import read_entry, write_entry
from tfkiln.runtime.compiled import Builds
from tfkiln.runtime.signatures import Build, CompiledSignature


def can_keep(module: Module) -> bool:
    """Whether an outline says all that a compiled object needs to know of `module`."""
    if module.initializer or module.refused or module.assets:
        return False
    is_numeric = all(variable.type.dtype.is_numeric for variable in module.mutable_variables().values())
    return is_numeric and not any(signature.defaults for signature in module.signatures.values())


def keep(fingerprint: str, module: Module, name: str, assumed: Sequence[TensorType], program: Program) -> None:
    """`program` is the code of the function `name`, and takes arguments of the types `assumed`."""
    header = {
        "assumed": [_spelt(type) for type in assumed],
        "program": [str(program.library), program.inputs, program.outputs, program.slot_count, program.parts],
    }
    write_entry(_entry_name(fingerprint, name), header, program.constants)
    _keep_outline(fingerprint, module)


def _entry_name(fingerprint: str, function: str) -> str:
    return digest(fingerprint, function, Toolchain().identity)


def _keep_outline(fingerprint: str, module: Module) -> None:
    variables = module.mutable_variables()
    saved = {name: variable.load() for name, variable in variables.items() if variable.load}
    entries = module.signatures.items()
    header = {
        "signatures": {key: [s.function, s.inputs, s.outputs, s.reads, s.writes] for key, s in entries},
        "functions": {s.function: [_spelt(type) for type in _declared(module, s.function)] for _, s in entries},
        "variables": {name: [_spelt(variable.type), variable.checkpoint_key] for name, variable in variables.items()},
        "saved": {name: _spelt(TensorType.of(array)) for name, array in saved.items()},
    }
    write_entry(fingerprint, header, list(saved.values()))


def recall_outline(fingerprint: str) -> Module | None:
    """A module whose functions are only their arguments."""
    entry = read_entry(fingerprint)
    if entry is None:
        return None
    header, arrays = entry
    functions = {name: Function(name, Region(Block(map(_type, types)))) for name, types in header["functions"].items()}
    signatures = {
        key: Signature(name, tuple(inputs), tuple(outputs), tuple(reads), tuple(writes))
        for key, (name, inputs, outputs, reads, writes) in header["signatures"].items()
    }
    return Module(functions, signatures, {variable.name: variable for variable in _variables(header, arrays)})


def _variables(header: dict[str, Any], arrays: list[Array]) -> Iterator[Variable]:
    saved = zip(header["saved"].items(), arrays, strict=True)
    values = {name: raw.view(dtype_named(dtype).numpy).reshape(shape) for (name, (dtype, shape)), raw in saved}
    for name, (type, checkpoint_key) in header["variables"].items():
        yield Variable(name, _type(type), values[name].view if name in values else None, checkpoint_key)


def _declared(module: Module, function: str) -> list[TensorType]:
    return [argument.type for argument in module.functions[function].arguments]


def _spelt(type: TensorType) -> list[Any]:
    return [type.dtype.name, type.dims and [dim if isinstance(dim, int) else str(dim) for dim in type.dims]]


def _type(spelt: list[Any]) -> TensorType:
    dtype, sizes = spelt
    dims = None if sizes is None else tuple(size if isinstance(size, int) else symbol(size) for size in sizes)
    return TensorType(dtype_named(dtype), dims)


class RecalledBuilds:
    """Gives the code that was kept, and turns to `afresh` only for a signature or a feed that has none."""

    def __init__(self, fingerprint: str, outline: Module, threads: int | None, afresh: Callable[[], Builds]) -> None:
        self._fingerprint, self._outline, self._threads, self._afresh = fingerprint, outline, threads, afresh
        self._fresh: Builds | None = None

    def build(self, name: str, types: Sequence[TensorType]) -> Build:
        if list(types) == _declared(self._outline, name) and (recalled := self._recall(name)):
            return recalled
        self._fresh = self._fresh or self._afresh()
        return self._fresh.build(name, types)

    def reset(self, initializer: CompiledSignature | None) -> None:
        if self._fresh:
            self._fresh.reset(initializer)

    def _recall(self, name: str) -> Build | None:
        entry = read_entry(_entry_name(self._fingerprint, name))
        if entry is None:
            return None
        header, constants = entry
        library, *layout = header["program"]
        if not is_intact(Path(library)):
            return None
        program = Program(Path(library), constants, *layout)
        return Build(load(program, self._threads), [_type(spelt) for spelt in header["assumed"]])
