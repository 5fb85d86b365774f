"""The pass flags. Each names a transformation of the compiler, and adapts it to a module that is text."""

from tfkiln.tf_opt.flags import control_flow, devices, general, lists, variables

GROUPS = tuple(module.GROUP for module in (lists, variables, control_flow, devices, general))
