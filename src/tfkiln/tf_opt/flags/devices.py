"""The flags for devices, replicas and TPU clusters."""

from functools import partial

from tfkiln.ir import Function, Module, Op
from tfkiln.passes.simplify.forwarding import forward_identities
from tfkiln.tf.lowering import all_lowerings
from tfkiln.tf_opt.passes import outside_compilation, replica_islands, replicate_hoisting, space_to_depth, tpu_layout
from tfkiln.tf_opt.passes.devices import device_of
from tfkiln.tf_opt.registry import flag

GROUP = "Devices"
# Passes take these out before anything is lowered, or they exist only for XLA.
_COMPILED_WITHOUT_A_LOWERING = (
    "Resource",
    "Assign",
    "ReadVariable",
    "Var",
    "TensorArray",
    "Stack",
    "Xla",
    "_Xla",
    "TPU",
)


@flag("tf-tensor-device-copy", GROUP)
def tensor_device_copy(module: Module) -> None:
    """Removes a `tf.Identity` or `tf.IdentityN` that is on the device where its operands are made.

    The pipeline runs in one address space, so there it removes them all.
    """
    for function in module.functions.values():
        forward_identities(function, partial(_copies_nothing, function))


def _copies_nothing(function: Function, op: Op) -> bool:
    stays = all(device_of(value, function) == op.attrs.get("device", "") for value in op.operands)
    return stays and op.name in ("tf.Identity", "tf.IdentityN")


@flag("tf-replicate-invariant-op-hoisting", GROUP)
def replicate_invariant_op_hoisting(module: Module) -> None:
    """Moves the ops that give every replica the same result ahead of their `tf_device.replicate`.

    The shape of a replicated input is taken from the first replica's, so replicas' inputs must have one shape.

    Differs: an op that is known to have an effect, or to talk to other replicas, stays. Upstream hoists it, after
    which it runs once and not once for each replica.
    """
    replicate_hoisting.hoist_replicate_invariants(module)


@flag("tf-hoist-broadcast-read", GROUP)
def hoist_broadcast_read(module: Module) -> None:
    """Reads a variable on the CPU once, ahead of a `tf_device.replicate`, and not once in each replica.

    Differs: nothing is hoisted if the replicas may write any variable, since two handles may name the same one.
    """
    replicate_hoisting.hoist_broadcast_reads(module)


@flag("tf-replicate-to-island", GROUP)
def replicate_to_island(module: Module, legacy_graph_export: bool = True) -> None:
    """Replaces an island that wraps a `tf_device.replicate` with islands for each replica, on that replica's devices.

    With `legacy-graph-export=false` each op gets an island of its own, and `_parallel_execution_ids`.

    Differs: a replicate that no island wraps is unrolled where it stands. The ops of one replica that have effects
    are joined by control edges here, not by a later pass.
    """
    replica_islands.replicate_to_islands(module, legacy_graph_export)


@flag("tf-mark-ops-for-outside-compilation", GROUP)
def mark_ops_for_outside_compilation(module: Module) -> None:
    """Marks the ops of a cluster with `allow_soft_placement` that cannot be compiled, and summaries in any cluster.

    An op that handles strings, or that runs a function with such an op in it, is marked too.

    Differs: what can be compiled is what tfkiln lowers to core, not what TensorFlow's bridge has kernels for.
    """
    outside_compilation.mark_for_outside_compilation(module, _is_compilable)


def _is_compilable(op: Op) -> bool:
    lowering = all_lowerings().get(op.kind)
    is_on_host = lowering is None or ".lowerings.host" in lowering.function.__module__
    return not is_on_host or op.kind.startswith(_COMPILED_WITHOUT_A_LOWERING)


@flag("tf-extract-outside-compilation", GROUP)
def extract_outside_compilation(module: Module) -> None:
    """Moves the ops marked `_xla_outside_compilation` from a cluster to the host, which runs beside it.

    Each run of marked ops receives its inputs and sends its results over one pair of channels.

    Differs: a loop or branch that holds a marked op goes to the host whole, where upstream runs it on both sides.
    Clusters with more than one core for each replica send through the first core.
    """
    outside_compilation.extract_outside_compilation(module)


@flag("tf-tpu-space-to-depth-pass", GROUP)
def tpu_space_to_depth(module: Module) -> None:
    """Turns a cluster's strided first convolution into an unstrided one, on an input that the host rearranges.

    The image must have a static shape and at most 8 channels, and may be cast and padded on the way. The kernel is
    rearranged to match, and its gradient is rearranged back.

    Differs: the gradient is cut out of the padded kernel at the kernel's own offset. Upstream cuts it at zero.
    """
    space_to_depth.move_space_to_depth(module)


@flag("tf-tpu-dynamic-layout-pass", GROUP)
def tpu_dynamic_layout(module: Module) -> None:
    """Copies inputs from a host iterator to the TPU in the layout that its compiler chooses for them."""
    tpu_layout.use_dynamic_layouts(module)
