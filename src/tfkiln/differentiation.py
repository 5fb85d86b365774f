"""The way from an imported module to the module of its gradient."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tfkiln import pipeline
from tfkiln.errors import Error, did_you_mean
from tfkiln.ir import Module, Role
from tfkiln.ir.cloning import clone_module
from tfkiln.passes.autodiff import differentiate
from tfkiln.passes.autodiff.marks import remove_marks
from tfkiln.rewrite.passes import Pass, on_each_function
from tfkiln.tf.passes.gradient_marks import mark_op_gradients, mark_overrides
from tfkiln.tf.state.freezing import UNFROZEN


def gradient_module(
    module: Module,
    of: str | Sequence[str] | None,
    wrt: str | Sequence[str],
    signature: str | None = None,
    output_gradients: bool = False,
) -> Module:
    """`of` is by default the sole output. `wrt` names inputs and variables; those variables stay mutable."""
    key = signature or (next(iter(module.signatures)) if len(module.signatures) == 1 else "serving_default")
    if key in module.refused:
        raise module.refused[key]
    if key not in module.signatures:
        raise Error(f"there is no signature {key!r}. Give signature= as one of {list(module.signatures)}.")
    entry = module.signatures[key]
    if of is None and len(entry.outputs) != 1:
        raise Error(f"this model has several outputs. Give of= as some of {list(entry.outputs)}.")
    outputs, names = _listed(entry.outputs if of is None else of), _listed(wrt)
    choices = [*entry.inputs, *module.variables]
    for name in (name for name in names if name not in choices):
        raise Error(f"there is no input or variable {name!r}.{did_you_mean(name, choices)} Choose from {choices}.")
    lowered = _to_core_with_marks(module, key, [name for name in names if name not in entry.inputs])
    differentiated = partial(differentiate, lowered, key, outputs, names, output_gradients)
    marked = differentiated()
    plain = replace(_unmarked(marked), differentiable=lambda: marked)
    if any(op.role is Role.LOOP for op in plain.walk()):
        plain.checkpointed = lambda bounds: _unmarked(differentiated(bounds))
    return plain


def _to_core_with_marks(module: Module, key: str, unfrozen: Sequence[str]) -> Module:
    source = clone_module(module.differentiable() if module.differentiable else module)
    entry = source.signatures[key]
    shaped = module.functions[module.signatures[key].function]
    if not pipeline.is_core(source):
        for argument, given in zip(source.functions[entry.function].arguments, shaped.arguments, strict=True):
            argument.type = given.type
        on_each_function(mark_overrides)(source)
    alone = replace(source, signatures={key: entry}, refused={}, attrs=module.attrs | {UNFROZEN: tuple(unfrozen)})
    lowered = pipeline.to_core(alone, optimise=False, before_lowering=[_mark_entry_point(key)])
    return replace(lowered, attrs=module.attrs)


def _mark_entry_point(key: str) -> Pass:
    def mark_gradients(module: Module) -> None:
        mark_op_gradients(module.functions[module.signatures[key].function])

    return mark_gradients


def _unmarked(module: Module) -> Module:
    module = clone_module(module)
    on_each_function(remove_marks)(module)
    return module


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
