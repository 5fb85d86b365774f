"""What keeps a model from becoming a C library."""

from collections.abc import Iterator

from tfkiln.backends.native.stages import accepts_alone
from tfkiln.errors import Blocker
from tfkiln.ir import Function, Module, Op, Role, Signature
from tfkiln.ir.dtypes import STRING

_RUN_IT = "or run the whole model with `tfkiln run`."


def library_blockers(module: Module) -> list[Blocker]:
    entries = [*module.signatures.values(), *filter(None, [needed_initializer(module)])]
    return [blocker for entry in entries for blocker in _blockers(entry, module.functions[entry.function])]


def needed_initializer(module: Module) -> Signature | None:
    """The initializer, if it sets a variable that a signature reads."""
    read = {name for signature in module.signatures.values() for name in signature.reads}
    return module.initializer if module.initializer and read.intersection(module.initializer.writes) else None


def _blockers(signature: Signature, function: Function) -> Iterator[Blocker]:
    arguments = list(zip((*signature.inputs, *signature.reads), function.arguments, strict=False))
    unranked = [name for name, argument in arguments if argument.type.dims is None]
    for name in unranked:
        remedy = f"Give it with --shape {name}=?,3." if name in signature.inputs else "Save it with a shape."
        yield Blocker(name, "C needs to know its rank.", remedy)
    variables = {*signature.reads, *signature.writes}
    for name, value in (*arguments, *zip((*signature.outputs, *signature.writes), function.results, strict=True)):
        if value.type.dtype.kind == "opaque":
            remedy = f"Choose other tensors with --input and --output, {_RUN_IT}"
            yield Blocker(name, f"the C target has no {value.type.dtype} tensors.", remedy)
        elif value.type.dtype == STRING and name in variables:
            yield Blocker(name, "a variable of strings cannot change in a C library.", "Run it with `tfkiln run`.")
    for op in function.walk():
        if not accepts_alone(op) and op.role is Role.PLAIN and not (unranked and _lacks_rank(op)):
            yield _explained(op)


def _lacks_rank(op: Op) -> bool:
    return any(operand.type.dims is None for operand in op.operands)


def _explained(op: Op) -> Blocker:
    dtypes = [value.type.dtype for value in (*op.operands, *op.results) if value.type.dtype.kind == "opaque"]
    kind = op.location.kind or op.kind
    cause = (
        f"the C target has no {dtypes[0]} tensors, which {kind} needs." if dtypes else f"only Python runs this {kind}."
    )
    return Blocker(str(op.location), cause, f"Start after it with --input, end before it with --output, {_RUN_IT}")
