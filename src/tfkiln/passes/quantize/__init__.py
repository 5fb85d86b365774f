"""One quantiser for every target. `runtime/quantization.py` drives it, since calibrating runs the model."""

from typing import Literal, TypeAlias

Reach: TypeAlias = Literal["layer_inputs", "chains", "throughout", "everywhere"]
"""How far integers reach in a model.

With `layer_inputs`, layers read levels and write floats. With `chains`, a layer writes levels if no float op would read
them. With `throughout`, layers always write levels, and an op between them joins in if its operands are levels already.
With `everywhere`, every op that has an integer form takes it, whatever that loses.
"""

WEIGHT_BITS = {"fp16": 16, "int8-weights": 8, "int4-weights": 4, "int8": 8, "int16": 8}
"""The modes of quantisation."""

INTEGER_MODES = ("int8", "int16")
"""Those that round activations too, to the type that they are named for."""
