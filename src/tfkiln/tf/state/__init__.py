"""Takes variables, tensor arrays and stacks out of `tf.*` functions, which leaves those pure."""

from tfkiln.rewrite.passes import Pass, on_each_function
from tfkiln.tf.state.arrays import decompose_stacks, decompose_tensor_arrays
from tfkiln.tf.state.freezing import drop_write_backs, freeze_variables
from tfkiln.tf.state.handles import resolve_handles
from tfkiln.tf.state.promotion import promote_variables
from tfkiln.tf.state.seeded_ops import count_seeded_draws
from tfkiln.tf.state.value_forms import expose_accesses

PASSES: list[Pass] = [
    on_each_function(decompose_tensor_arrays),
    on_each_function(decompose_stacks),
    expose_accesses,
    count_seeded_draws,
    resolve_handles,
    drop_write_backs,
    freeze_variables,
    promote_variables,
]
"""For a module whose calls are inlined, and whose loops capture the handles that they do not change."""
