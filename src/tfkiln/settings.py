"""What a user may ask of any target: to quantise the model, and to fit it in a memory budget."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tfkiln.errors import Error, check_choice
from tfkiln.passes.quantize import INTEGER_MODES, WEIGHT_BITS

Calibration: TypeAlias = Iterable[Any] | Callable[[], Iterable[Any]]
"""Samples, or a function that yields them, as TensorFlow's `representative_dataset` is."""


def listed_samples(calibration: Calibration) -> list[Any]:
    """Each is copied, since a generator may fill one buffer again and again."""
    if isinstance(calibration, Mapping):
        raise Error("calibration takes several samples. Give a list of dicts from input names to arrays.")
    return [copy.deepcopy(sample) for sample in (calibration() if callable(calibration) else calibration)]


@dataclass(frozen=True, kw_only=True)
class Settings:
    quantize: str | None = None
    calibration: Sequence[Any] = ()
    integer_only: bool = False
    io_type: str = "float32"
    memory_budget: int | None = None

    def __post_init__(self) -> None:
        if self.quantize:
            check_choice("quantisation", self.quantize, list(WEIGHT_BITS))
        check_choice("type of inputs and outputs", self.io_type, ["float32", "int8", "uint8", "int16"])
        if self.quantize not in INTEGER_MODES and (self.integer_only or self.io_type != "float32"):
            raise Error("--integer-only and --io-type are for integer activations. Use --quantize int8 or int16.")
        if self.quantize not in (*INTEGER_MODES, "int4-weights") and self.calibration:
            raise Error(
                "nothing here would use --calibration. Leave it out, or use --quantize int8, int16 or int4-weights."
            )

    @property
    def changes_core(self) -> bool:
        return bool(self.quantize) or self.memory_budget is not None
