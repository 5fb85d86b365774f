"""Writes a model as a StableHLO module, with one public function for each signature."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tfkiln import core
from tfkiln.backends.xla.bounding import fix_sizes, size_blockers
from tfkiln.backends.xla.emitter import Notes, function_lines
from tfkiln.backends.xla.integer_forms import use_integer_forms
from tfkiln.backends.xla.prepare import expand_composites, prepare, tidy
from tfkiln.backends.xla.status import checks_to_status, holds
from tfkiln.backends.xla.writer import type_text
from tfkiln.core import Builder
from tfkiln.core.definitions import define
from tfkiln.core.failures import fill_in
from tfkiln.errors import BlockedError, Blocker, import_extra
from tfkiln.files import same_format, staged
from tfkiln.ir import Block, Function, Module, Region, Shape, Signature, SymbolRef, TensorType
from tfkiln.ir.cloning import clone_function
from tfkiln.ir.text.spelling import quote
from tfkiln.passes.randomness import seed_randomness

_GOAL = "becoming StableHLO"

define("assert_shapes", lambda holds, message: [], pure=False)


def write_stablehlo(
    module: Module, path: Path, *, bytecode: bool = False, bounds: Mapping[str, int] | None = None
) -> None:
    """`module` is in core. The largest of `bounds` is the room that each growing list gets."""
    entries = _named_entries(module)
    if blockers := [blocker for _, entry in entries.values() for blocker in _host_blockers(module, entry)]:
        raise BlockedError(_GOAL, blockers)
    lines = _module_lines(module, entries, max((bounds or {}).values(), default=None))
    with staged(path, same_format([".stablehlo", ".mlir"], b"jax.")) as draft:
        if bytecode:
            draft.write_bytes(_portable_bytecode("".join(lines)))
        else:
            with draft.open("w", encoding="utf-8") as file:
                file.writelines(lines)


def _named_entries(module: Module) -> dict[str, tuple[str, Signature]]:
    """Each function's key and signature. Consumers look for `main`, so a plain call's signature goes there."""
    main = "serving_default" if "serving_default" in module.signatures else next(iter(module.signatures))
    entries = {"main" if key == main else f"signature.{key}": (key, entry) for key, entry in module.signatures.items()}
    if module.initializer and module.initializer.writes:
        entries["initializer"] = "", module.initializer
    return entries


def _host_blockers(module: Module, signature: Signature) -> list[Blocker]:
    function, remedy = module.functions[signature.function], "Cut the model around it with --input and --output."
    blockers = []
    for name, argument in zip((*signature.inputs, *signature.reads), function.arguments, strict=True):
        if argument.type.dims is None:
            blockers.append(Blocker(name, "its rank is unknown.", f"Give it with --shape {name}=..."))
        elif not argument.type.dtype.is_numeric:
            blockers.append(Blocker(name, "StableHLO has no strings.", remedy))
    for op in function.walk():
        if op.name.startswith("tf.") or not all(result.type.dtype.is_numeric for result in op.results):
            blockers.append(Blocker(str(op.location), f"{op.location.kind or op.kind} runs on the host only.", remedy))
    return blockers


def _module_lines(module: Module, entries: Mapping[str, tuple[str, Signature]], bound: int | None) -> Iterator[str]:
    yield "module @model attributes {jax.uses_shape_polymorphism = true} {\n"
    written: dict[tuple[object, ...], str] = {}
    for name in sorted(entries, key=lambda name: name != "main"):
        key, signature = entries[name]
        function, notes = _prepared(signature, clone_function(module.functions[signature.function]), bound)
        notes = replace(notes, function=key and f"tfkiln.signature = {quote(key)}")
        header, *body = function_lines(function, name, notes)
        # A Keras export has one signature under two keys, and its weights should be in the file once.
        types = (type_text(argument.type) for argument in function.arguments)
        twin = written.setdefault((*types, *(hashlib.sha256(line.encode()).digest() for line in body)), name)
        yield from [header, *body] if twin == name else function_lines(_calling(twin, function), name, notes)
    read = dict.fromkeys(name for _, signature in entries.values() for name in signature.reads)
    if saved := {name: load for name in read if (load := module.variables[name].load)}:
        b = Builder(Function("saved_state", Region(Block())))
        b.insert("func.return", [b.constant(load()) for load in saved.values()])
        yield from function_lines(b.function, "saved_state", Notes(results=_notes("variable", list(saved))))
    yield "}\n"


def _calling(callee: str, like: Function) -> Function:
    b = Builder(Function(like.name, Region(Block(argument.type for argument in like.arguments))))
    types, arguments = [result.type for result in like.results], map(b.wrap, b.function.arguments)
    b.insert("func.return", b.insert("func.call", arguments, types, {"callee": SymbolRef(callee)}))
    return b.function


def _prepared(signature: Signature, function: Function, bound: int | None) -> tuple[Function, Notes]:
    taken = [argument.type.shape for argument in function.arguments]
    given = [result.type.shape for result in function.results]
    arguments = _shaped([*_notes("input", signature.inputs), *_notes("variable", signature.reads)], taken)
    results = _shaped([*_notes("output", signature.outputs), *_notes("variable", signature.writes)], given)
    if seed_randomness(function):
        arguments.append("tfkiln.seed")
    use_integer_forms(function)
    expand_composites(function)
    if any(op.binds for op in function.walk()):
        function, sizes = fix_sizes(function, bound)
        tidy(function)
        if blockers := size_blockers(function):
            raise BlockedError(_GOAL, blockers)
        results += _notes("size", sizes)
    prepare(function, portable=True, on_cpu=False)
    _assert_shapes(function)
    checks = checks_to_status(function)
    messages = ", ".join(quote(f"{op.location}: {fill_in(op.attrs['message'], ())}") for op in checks)
    if checks:
        results.append(f"tfkiln.status = [{messages}]")
    return function, Notes(arguments, results)


def _notes(role: str, names: Sequence[str]) -> list[str]:
    return [f"tfkiln.{role} = {quote(name)}" for name in names]


def _shaped(notes: Sequence[str], shapes: Sequence[Shape]) -> list[str]:
    return [f"{note}, tfkiln.shape = {quote(str(list(shape)))}" for note, shape in zip(notes, shapes, strict=True)]


def _assert_shapes(function: Function) -> None:
    """Have the consumer refuse shapes that break a requirement, or that differ where they share a name."""
    b, seen = Builder(function, before=function.body.first), set()
    for argument in function.arguments:
        declared, users, own = argument.type.shape, list(argument.users), []
        for dim in declared:
            own.append(function.fresh_symbol() if not isinstance(dim, int) and dim in seen else dim)
            seen.add(dim)
        argument.type = TensorType(argument.type.dtype, tuple(own))
        conformed = core.conform(b.wrap(argument), declared, "an input").value
        if conformed is not argument:
            for user in users:
                user.replace_operand(argument, conformed)
    for op in function.body:
        if op.name == "core.require":
            b = Builder(function, before=op)
            message = f"{op.location}: {fill_in(op.attrs['message'], op.attrs['shown'])}"
            b.emit_all("assert_shapes", holds(b, op), message=message.replace("{", "(").replace("}", ")"))
            op.erase()


def _portable_bytecode(text: str) -> bytes:
    """For consumers that are up to twelve weeks older than the installed jaxlib, and all newer ones."""
    stablehlo = import_extra("jaxlib.mlir.dialects.stablehlo", "xla")
    version = stablehlo.get_version_from_compatibility_requirement(stablehlo.StablehloCompatibilityRequirement.WEEK_12)
    return bytes(stablehlo.serialize_portable_artifact_str(text, version))
