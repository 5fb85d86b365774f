"""The flags that work on any ops, and those that leave TensorFlow's dialect."""

import tempfile
from pathlib import Path

from tfkiln import pipeline
from tfkiln.backends.tflite.text import tfl_stage
from tfkiln.importers.mlir.modules import as_model
from tfkiln.ir import Module, SymbolRef
from tfkiln.ir.text.literals import GLOBALS
from tfkiln.passes.simplify.cse import merge_duplicates
from tfkiln.passes.simplify.dead_code import remove_dead_code, remove_dead_functions
from tfkiln.passes.simplify.inlining import inline_calls
from tfkiln.rewrite.passes import on_each_function
from tfkiln.tf.passes import shape_inference
from tfkiln.tf_opt.passes import canonical, composite_functions, four_bits, narrow_products, pinning
from tfkiln.tf_opt.passes.callee_regions import is_private
from tfkiln.tf_opt.registry import flag

GROUP = "General"


@flag("canonicalize", GROUP)
def canonicalize(module: Module) -> None:
    """Folds constants, takes branches that are known, and removes ops that change nothing or that nothing uses.

    Each function is lowered to core on the side and simplified there. An op goes where its result turns out to be a
    constant or an earlier value.

    Differs: an op is never replaced by another one, as `tf.Add` is by `tf.AddV2` upstream, and constants stay where
    they are used.
    """
    canonical.canonicalize(module)


@flag("cse", GROUP)
def cse(module: Module) -> None:
    """Reuses an earlier pure op that has the same operands and attributes, and removes pure ops that nothing uses."""
    on_each_function(merge_duplicates)(module)
    on_each_function(remove_dead_code)(module)


@flag("inline", GROUP)
def inline(module: Module) -> None:
    """Replaces calls with their callees' bodies, and removes the private functions that nothing names any more.

    Calls of functions that are recursive, that have several blocks or that have no body stay.

    Differs: the result is not canonicalized as well.
    """
    inline_calls(module)
    symbol_dce(module)


@flag("symbol-dce", GROUP)
def symbol_dce(module: Module) -> None:
    """Removes the private functions that no public function and no top-level op can reach."""
    attrs = [value for op in module.attrs.get(GLOBALS, ()) for value in op.attrs.values()]
    items = (item for value in attrs for item in (value if isinstance(value, tuple) else [value]))
    roots = [item.name for item in items if isinstance(item, SymbolRef)]
    remove_dead_functions(module, [*roots, *(name for name, it in module.functions.items() if not is_private(it))])


@flag("tf-shape-inference", GROUP)
def infer_shapes(module: Module) -> None:
    """Refines types with the shapes that lowering finds, through calls, branches and loops.

    Sizes are tracked as symbols, so a size that is taken apart and put together again is still known.

    Differs: what a resource or a variant holds is not refined, nor are the types in a function with several blocks.
    """
    shape_inference.infer_shapes(module)


@flag("xla-legalize-tf", GROUP)
def legalize_to_stablehlo(module: Module) -> str:
    """Compiles the module's entry points to StableHLO, as `--to stablehlo` does. It must be the last pass.

    Differs: the result is StableHLO and not MHLO, calls are inlined, the ops are optimised on the way, and an op that
    cannot be compiled is an error.
    """
    from tfkiln.backends.xla.export import write_stablehlo

    with tempfile.TemporaryDirectory() as folder:
        write_stablehlo(_in_core(module), path := Path(folder, "module.mlir"))
        return path.read_text(encoding="utf-8")


@flag("tfl-legalize-tf", GROUP)
def legalize_to_tfl(module: Module) -> None:
    """Turns the module's entry points into the `tfl.*` ops that `--to tflite` would write.

    Differs: calls are inlined, the ops are optimised and fused on the way, and an op that cannot be converted is an
    error, where upstream leaves it.
    """
    converted = tfl_stage(_in_core(module))
    module.functions, module.variables = converted.functions, converted.variables
    module.signatures, module.initializer = converted.signatures, converted.initializer


def _in_core(module: Module) -> Module:
    return pipeline.to_optimised_core(as_model(module, Path("the module")))


@flag("tfl-prepare-composite-funcs-tf", GROUP)
def prepare_composite_functions(module: Module) -> None:
    """Gives a function whose `tf._implements` names a fused op that op for a body.

    It knows `embedding_matmul`, `non_max_suppression_padded_v2`, `TFLite_Detection_PostProcess`,
    `addons:MaxUnpooling2D`, `addons:DenseImageWarp`, anything marked `tfl_fusable_op`, and Keras's LSTM.

    Differs: a function that does not fit its op keeps its body, without an error; so do `LSTMCellSimple` and the
    IndyLSTM. An LSTM is fused only where no caller reads its cell state, which upstream replaces with zeros, and its
    cell is not clipped at 10.
    """
    composite_functions.fuse_composite_functions(module)


@flag("tfl-pin-ops-with-side-effects", GROUP)
def pin_ops_with_side_effects(module: Module) -> None:
    """Wraps each op that has an effect in a `tfl.control_node` that waits for the one before."""
    pinning.pin_ops_with_effects(module)


@flag("tfl-reduce-type-precision", GROUP)
def reduce_type_precision(module: Module) -> None:
    """Stores an `i8` constant as `i4` where its values fit.

    Differs: only where every user takes four bits there, as the weights of a product or the table of a lookup.
    """
    four_bits.reduce_type_precision(module)


@flag("quant-replace-cast-hacks-with-tf-xla-ops", GROUP)
def replace_cast_hacks(module: Module) -> None:
    """Turns an `i32` product or convolution of widened `i8` tensors into `tf.XlaDotV2` or `tf.XlaConvV2` on `i8`.

    Zero points must be constants, so run `-inline` first. They are subtracted from the result.

    Differs: a convolution with a zero point in its kernel, and a `tf.Einsum` with an ellipsis, stay as they are.
    """
    narrow_products.replace_cast_hacks(module)
