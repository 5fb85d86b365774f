"""The passes from core to `tfl.*`, in order."""

from dataclasses import replace
from functools import partial

from tfkiln.backends.tflite import (
    complex_numbers,
    exact_forms,
    fused_operators,
    growth,
    list_writes,
    loops,
    lstm,
    micro,
    non_finite,
    quantized,
    quotients,
    reshapes,
    rounding,
    state,
    unsigned,
)
from tfkiln.backends.tflite import lowerings as lowerings
from tfkiln.backends.tflite.blockers import blockers_in
from tfkiln.backends.tflite.examples import example_sizes
from tfkiln.backends.tflite.grids import note_grids_at_the_ends
from tfkiln.backends.tflite.isolation import isolate_regions
from tfkiln.backends.tflite.lowering import LOWERINGS, lower
from tfkiln.backends.tflite.ranks import enforce_assumed_ranks
from tfkiln.backends.tflite.tables import convert_tables
from tfkiln.backends.tflite.target import TFLite
from tfkiln.backends.tflite.tf_ops import convert_tf_ops
from tfkiln.backends.tflite.vocabulary import indices, tfl
from tfkiln.core import Builder, Tensor, equal
from tfkiln.core.definitions import DEFINITIONS
from tfkiln.errors import BlockedError, Blocker
from tfkiln.ir import Dim, Function, Module, Op
from tfkiln.ir.cloning import clone_function
from tfkiln.passes.simplify import quantized_rules
from tfkiln.passes.simplify.cse import merge_duplicates
from tfkiln.passes.simplify.dead_code import remove_dead_code
from tfkiln.rewrite.rules import Rules


def to_tfl(core_module: Module, options: TFLite | None = None) -> Module:
    """The entry points of a core module as `tfl.*` functions. Raises with every blocker at once."""
    options, module = options or TFLite(), _entry_points(core_module)
    convert_tables(module)
    if options.state == "io":
        state.expose_variables(module)
    state.hold_variables(module)
    state.call_initializer(module)
    equal_sizes, blockers = {}, list[Blocker]()
    for_micro = list(micro.blockers_at_the_ends(module)) if options.is_micro else []
    for entry in module.entry_points():
        function = module.functions[entry.function]
        function.attrs["tfl.sizes"], equal_sizes[function] = example_sizes(function), _required_equal(function)
        note_grids_at_the_ends(function)
        _check_shared_sizes(function)
        enforce_assumed_ranks(module, entry)
        convert_tf_ops(function, module, options)
        _select_kernels(function, options)
        blockers += blockers_in(function, entry)
    if blockers:
        raise BlockedError("becoming a TFLite file", [*for_micro, *blockers])
    for function, pairs in equal_sizes.items():
        _finish(function, pairs, options)
        for_micro += micro.blockers_in(function) if options.is_micro else ()
    if for_micro:
        raise BlockedError(micro.GOAL, for_micro)
    return module


def _entry_points(source: Module) -> Module:
    """A copy in which each has a function of its own."""
    module = replace(source, functions={})

    def copied(name: str) -> str:
        return module.add(clone_function(source.functions[name])).name

    module.signatures = {
        key: replace(entry, function=copied(entry.function)) for key, entry in source.signatures.items()
    }
    if source.initializer:
        module.initializer = replace(source.initializer, function=copied(source.initializer.function))
    return module


def _required_equal(function: Function) -> set[tuple[Dim, Dim]]:
    requirements = (op.attrs for op in function.body if op.name == "core.require")
    return {(attrs["left"], attrs["right"]) for attrs in requirements if attrs["relation"] == "=="}


def _check_shared_sizes(function: Function) -> None:
    """Inputs may have a size in common, which is read from the first of them."""
    b, seen = Builder(function, before=function.body.first), set()
    for argument in map(b.wrap, function.arguments):
        for axis, dim in enumerate(argument.type.dims or ()):
            if dim in seen and not isinstance(dim, int):
                shape = tfl("shape", indices(argument.rank), argument, out_type="int32")
                b.check(equal(shape[axis], dim), "")
            seen.add(dim)


def _drop(function: Function, *names: str) -> None:
    for op in function.walk():
        if op.name in names:
            op.erase()


def _select_kernels(function: Function, options: TFLite) -> None:
    """Replace core ops with `tfl.*` ops, once composites and loops are in the forms that LiteRT has kernels for."""
    if not options.checks:
        _drop(function, "core.check", "core.require")
    if options.fuse_lstm:
        lstm.fuse_lstms(function)
    Rules(rounding.rules, *[rounding.for_micro] * options.is_micro).apply(function)
    simplifying = Rules(
        complex_numbers.rules, exact_forms.rules, quantized_rules.rules, quotients.rules, unsigned.rules
    )
    simplifying.on(*DEFINITIONS.keys() - {"core.constant"})(_make_empty)
    simplifying.on(*DEFINITIONS.keys() - {"core.widen_weights"})(_expand)
    simplifying.apply(function)
    remove_dead_code(function)
    growth.grow_between_runs(function)
    loops.mark_safe_reads(function)
    if not options.is_micro:  # Its lists are short, and its memory is scarcer than its time.
        list_writes.buffer_list_writes(function)
    loops.add_spare_rows(function)
    selecting = Rules(simplifying, *[micro.rules] * options.is_micro)
    selecting.on(*LOWERINGS)(partial(lower, narrow_float64=options.narrow_float64))
    selecting.apply(function)
    remove_dead_code(function)


def _make_empty(b: Builder, op: Op) -> list[Tensor] | None:
    """Many kernels fail on tensors that have no elements."""
    types = [result.type for result in op.results]
    is_fill = op.kind == "broadcast" and not op.operands[0].type.dims
    if not types or is_fill or op.binds or not all(0 in (type.dims or ()) for type in types):
        return None
    return [b.zeros(type.shape, type.dtype) for type in types]


def _expand(b: Builder, op: Op) -> Tensor | list[Tensor] | None:
    """A composite that has no kernel."""
    expand = DEFINITIONS[op.name].expand
    if expand is None or (op.name in LOWERINGS and LOWERINGS[op.name].when(op)):
        return None
    expansion: Tensor | list[Tensor] = expand(b, *b.operands(op), **op.attrs)
    return expansion


def _finish(function: Function, equal: set[tuple[Dim, Dim]], options: TFLite) -> None:
    """Fuse operators, choose the integer kernels, and make each region fit to be a subgraph."""
    merge_duplicates(function)
    fused_operators.rules.apply(function)
    remove_dead_code(function)
    reshapes.merge(function)
    _drop(function, "core.require")  # The model's own are lowered by now; a rewrite's hold by construction.
    remove_dead_code(function)
    reshapes.lower_reshapes(function, equal)
    quantized.use_integer_kernels(function)
    non_finite.keep_nans(function)
    reshapes.restate_image_outputs(function)
    isolate_regions(function)
    if options.is_micro:
        micro.replace_missing_operators(function)
    for op in function.walk():
        if op.name == "core.constant":
            op.name = "tfl.pseudo_const"
