"""The flags for TensorLists, TensorArrays and stacks."""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np

from tfkiln.errors import Error
from tfkiln.ir import Function, Module
from tfkiln.ir.cloning import clone_module
from tfkiln.passes.simplify.forwarding import forward_invariants
from tfkiln.tf.emitter import Emitter
from tfkiln.tf.passes import custom_lists
from tfkiln.tf.passes.shape_inference import infer_shapes
from tfkiln.tf.state.arrays import decompose_stacks, decompose_tensor_arrays
from tfkiln.tf_opt.passes import list_copies
from tfkiln.tf_opt.passes.callee_regions import callees_as_regions, forward_handles, passes_handles
from tfkiln.tf_opt.passes.devices import set_operand
from tfkiln.tf_opt.passes.list_decomposition import decompose_lists, is_list_op
from tfkiln.tf_opt.registry import flag

GROUP = "Lists"
_MAKE_LISTS = ("tf.TensorListReserve", "tf.EmptyTensorList")


@flag("tf-tensor-list-ops-decomposition", GROUP)
def tensor_list_ops_decomposition(module: Module) -> None:
    """Replaces each TensorList with a buffer and a length, through loops, branches and calls.

    The list ops are lowered as the pipeline lowers them, and written back as `tf.*` ops. Shapes are inferred first.
    What TensorFlow would check at run time becomes a `tf.Assert`.

    Differs: a list needs no largest size and no static element shape, and its elements may differ in shape.
    """
    _decompose(module, "_tensorlist_decomposed")


@flag("tf-tensor-array-ops-decomposition", GROUP)
def tensor_array_ops_decomposition(module: Module) -> None:
    """Replaces each TensorArray, and its gradients, with buffers that loops, branches and calls take and give.

    An array first becomes a list, and then all of its function's lists are decomposed.

    Differs: the buffers are values and not local variables, and an array's size may be dynamic or grow.
    """
    _decompose(module, "_tensorarray_decomposed", partial(_to_lists, "tf.TensorArray", decompose_tensor_arrays))


@flag("tf-stack-ops-decomposition", GROUP)
def stack_ops_decomposition(module: Module) -> None:
    """Replaces each stack with a buffer and a length that loops, branches and calls take and give.

    A stack first becomes a list, and then all of its function's lists are decomposed.

    Differs: the buffers are values and not local variables, and a stack needs no largest size.
    """
    _decompose(module, "_stack_decomposed", partial(_to_lists, "tf.Stack", decompose_stacks))


def _to_lists(prefix: str, convert: Callable[[Function], None], function: Function) -> None:
    if any(op.name.startswith(prefix) for op in function.walk()):
        forward_handles(function)
        forward_invariants(function)
        convert(function)


@flag("tf-replicate-tensor-list-init-ops", GROUP)
def replicate_tensor_list_init_ops(module: Module) -> None:
    """Gives each use of a new list a `tf.TensorListReserve` or `tf.EmptyTensorList` of its own.

    Upstream needs this before each use can have its own element shape. Here what is written gives the shape.
    """
    list_copies.replicate_list_initializers(module)


@flag("tfl-lower-static-tensor-list", GROUP)
def lower_static_tensor_list(
    module: Module,
    allow_tensorlist_pass_through: bool = False,
    default_to_single_batch: bool = True,
    enable_dynamic_update_slice: bool = False,
) -> None:
    """Replaces each TensorList with tensors, as `-tf-tensor-list-ops-decomposition` does.

    With `allow-tensorlist-pass-through`, a module whose lists cannot all be replaced stays as it is. With
    `enable-dynamic-update-slice`, elements are written by `tf.XlaDynamicUpdateSlice`. With `default-to-single-batch`,
    an open first size in an `element_shape` counts as 1.

    Differs: that size counts as 1 only if the module cannot be lowered otherwise. What is written mostly gives it.
    """
    preparations = [None, _single_batch] if default_to_single_batch else [None]
    failures = []
    for prepare in preparations:
        attempt = clone_module(module)
        try:
            _decompose(attempt, "_lowered", prepare, enable_dynamic_update_slice)
        except Error as error:
            failures.append(error)
        else:
            module.functions = attempt.functions
            return
    if not allow_tensorlist_pass_through:
        raise failures[0]


@flag("tfl-legalize-tensorlist", GROUP)
def legalize_tensorlist(module: Module) -> None:
    """Turns all of a module's list ops into the custom ops that LiteRT has for them, or none if one has no kernel.

    The kernels take elements of `f32`, `i32`, `i64` and `i1`.
    """
    if obstacles := custom_lists.legalize_tensor_lists(module):
        op = obstacles[0]
        sys.stderr.write(f"{op.location}: warning: LiteRT has no kernel for this {op.kind}, so all lists stay.\n")


def _decompose(
    module: Module, suffix: str, prepare: Callable[[Function], None] | None = None, xla_updates: bool = False
) -> None:
    if not any(map(is_list_op, module.walk())) and not prepare:
        return
    with callees_as_regions(module, passes_handles, suffix) as roots:
        for function in roots:
            if prepare:
                prepare(function)
            if any(map(is_list_op, function.walk())):
                _trust_element_types(function)
                infer_shapes(Module({function.name: function}))
                module.functions[function.name] = decompose_lists(function, xla_updates)


def _trust_element_types(function: Function) -> None:
    """MLIR's type for a list may say more about its elements than the `element_shape` does."""
    for op in function.walk():
        if op.name in _MAKE_LISTS and (held := op.result.type.dtype.subtypes) and held[0].is_static:
            set_operand(op, 0, Emitter.ahead_of(op).constant(held[0].shape))


def _single_batch(function: Function) -> None:
    for op in function.walk():
        shape = op.operands[0].constant if op.name in _MAKE_LISTS else None
        if isinstance(shape, np.ndarray) and shape.ndim == 1 and shape[:1].tolist() == [-1]:
            set_operand(op, 0, Emitter.ahead_of(op).constant([1, *shape[1:]]))
