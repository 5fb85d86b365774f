"""Cuts a signature at the layers and nodes inside its functions, where a TensorFlow 2 model keeps nearly everything."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tfkiln.errors import Error, did_you_mean
from tfkiln.importers.tensorflow.nodes import parse_tensor
from tfkiln.ir import Function, Module, Op, PartialShape, TensorType, Value
from tfkiln.ir.dependencies import functions_named, values_used
from tfkiln.ir.dtypes import RESOURCE, VARIANT
from tfkiln.passes.simplify.dead_code import remove_dead_functions
from tfkiln.passes.simplify.inlining import inline_calls_in

_WITHOUT_EFFECT = ("Read", "ResourceGather", "LookupTableFind", "LookupTableSize")


def cut_inside(module: Module, key: str, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """A name is one of the signature's own, a node's, or a name scope's, which stands for what leaves that scope."""
    signature = module.signatures[key]
    function = module.functions[signature.function]
    inline_calls_in(function, module)
    own_inputs = dict(zip(signature.inputs, function.arguments, strict=True))
    own_outputs = dict(zip(signature.outputs, function.results, strict=True))
    found = {name: own_outputs.get(name) or _find(module, function, name) for name in outputs} or own_outputs
    sources = {name: own_inputs.get(name) or _find(module, function, name) for name in inputs}
    function.body.terminator.set_operands(found.values())
    fed = {name: source if name in own_inputs else _feed(function, source) for name, source in sources.items()}
    _prune(module, function)
    fed |= {name: argument for name, argument in own_inputs.items() if argument.users}
    function.body.arguments = list(fed.values())
    defaults = {name: value for name, value in signature.defaults.items() if name in fed}
    module.signatures[key] = replace(signature, inputs=tuple(fed), outputs=tuple(found), defaults=defaults)
    remove_dead_functions(module)


def _find(module: Module, function: Function, name: str) -> Value:
    """The start of a path may be left out, where that leaves no doubt."""
    stem, index = parse_tensor(name)
    ops = [op for op in function.body.ops()[:-1] if op.kind != "VarHandleOp"]  # Variables have scopes of their own.
    paths = {path for op in ops for path in _paths_to(op)}
    matches = [stem] if stem in paths else sorted(path for path in paths if path.endswith(f"/{stem}"))
    if len(matches) > 1:
        raise Error(f"several layers are named {stem!r}. Choose one of {', '.join(matches[:10])}.")
    if not matches:
        for op in (op for op in ops if any(functions_named(op))):
            inner = (each for callee in functions_named(op) if callee for each in module.functions[callee].walk())
            if any(stem in _paths_to(each) for each in inner):
                raise Error(
                    f"{name} is inside a loop or a branch. Cut the model at all of that, which is {op.location}."
                )
        raise Error(
            f"the model has no layer or tensor {name!r}.{did_you_mean(stem, paths)} `tfkiln inspect` lists them."
        )
    members = [op for op in ops if matches[0] in _paths_to(op)]
    nodes = [op for op in members if op.location.layer == matches[0] and op.results]
    if sum(op.kind == op.location.kind for op in nodes) > 1:
        raise Error(f"several nodes are named {matches[0]}. Cut the model at a layer that holds one of them.")
    values = nodes[-1].results if nodes else _leaving(members)
    if index >= len(values):
        raise Error(f"there is no tensor {name!r}: {matches[0]} gives {len(values)}.")
    return values[index]


def _paths_to(op: Op) -> list[str]:
    parts = op.location.layer.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _leaving(members: list[Op]) -> list[Value]:
    """The tensors that these ops give to others. Masks, and the like, come after the data."""
    inside = set(members)
    values = [value for op in members for value in op.results if value.type.dtype not in (RESOURCE, VARIANT)]
    leaving = [value for value in values if not inside.issuperset(value.users)] or values[-1:]
    return sorted(leaving, key=lambda value: value.type.dtype.kind == "bool")


def _feed(function: Function, value: Value) -> Value:
    """Its shape is the one that the file records, if it does."""
    hints = value.op.attrs.get("_output_shapes", ()) if value.op else ()
    hint = hints[value.index] if value.index < len(hints) else None
    dims = hint.dims if isinstance(hint, PartialShape) else value.type.dims
    argument = function.body.add_argument(TensorType(value.type.dtype, dims))
    value.replace_uses(argument)
    return argument


def _prune(module: Module, function: Function) -> None:
    """Keep what the results need, the updates of the resources that those use, and the checks on what they compute."""
    ops = function.body.ops()
    needed, all_effects = _needed(ops[-1:]), [op for op in ops if _has_effect(module, op)]
    while True:
        values = {value for op in needed for value in (*values_used(op), *op.results)}
        effects = [op for op in all_effects if op not in needed and _concerns(op, values)]
        if not effects:
            break
        needed = _needed([*needed, *effects])
    for op in reversed(ops):
        if op not in needed:
            op.erase()


def _has_effect(module: Module, op: Op) -> bool:
    """Itself, or in a function that it runs."""
    pending, seen = [op], set[str]()
    while pending:
        inner = pending.pop()
        callees = {name for name in functions_named(inner) if name}
        if not callees and not inner.spec.pure and not inner.kind.startswith(_WITHOUT_EFFECT):
            return True
        pending += [each for name in callees - seen for each in module.functions[name].body.ops()[:-1]]
        seen |= callees
    return False


def _concerns(effect: Op, values: set[Value]) -> bool:
    if any(value.type.dtype == RESOURCE for value in effect.operands):
        return any(value.type.dtype == RESOURCE and value in values for value in effect.operands)
    # A check is kept if it takes nothing but pure arithmetic on values that are computed anyway.
    pending, seen = [value for value in effect.operands if value not in values], set[Op]()
    while pending:
        op = pending.pop().op
        if op is None or not op.spec.pure or op.location.layer.rpartition("/")[0] not in effect.location.layer:
            return False
        if op not in seen:
            seen.add(op)
            pending += [value for value in op.operands if value not in values]
    return not any(result.users for result in effect.results)


def _needed(roots: Iterable[Op]) -> set[Op]:
    needed, pending = set[Op](), list(roots)
    while pending:
        if (op := pending.pop()) not in needed:
            needed.add(op)
            pending += [value.op for value in values_used(op) if value.op]
    return needed
