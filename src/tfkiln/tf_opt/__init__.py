"""Imitations of the passes of TensorFlow's `tf-opt`, for `tfkiln opt`. Compiling a model uses nothing in here.

`flags/` has a function for each of upstream's flags. Some adapt one of the compiler's own passes to MLIR text, which
must keep its functions and its attributes. The others run a pass in `passes/`, which exists only for that flag.
"""

from tfkiln.tf_opt.flags import control_flow, devices, general, lists, variables
from tfkiln.tf_opt.registry import FLAGS

GROUPS = tuple(module.GROUP for module in (lists, variables, control_flow, devices, general))

__all__ = ["FLAGS", "GROUPS"]
