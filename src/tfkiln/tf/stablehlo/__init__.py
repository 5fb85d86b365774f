"""Lowers StableHLO, which `XlaCallModule` holds, to core.

`programs` decodes a module, and `lowering` walks it. The other modules hold the rule for each op.
"""

from tfkiln.tf.stablehlo import control, elementwise, indexing, layout, linear, reductions, sorting  # noqa: F401
from tfkiln.tf.stablehlo.programs import Program, program_of

__all__ = ["Program", "program_of"]
