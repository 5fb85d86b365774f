"""What may be done to optimised core to make it smaller: quantising it, and fitting it in a memory budget."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tfkiln.errors import Error, check_choice
from tfkiln.ir import Module
from tfkiln.passes.quantize import WEIGHT_BITS

Feed: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Shrinking:
    quantize: str | None
    calibration: Sequence[Feed]
    memory_budget: int | None
    bounds: Mapping[str, int]
    integer_only: bool = False
    io_type: str = "float32"

    def __post_init__(self) -> None:
        if self.quantize:
            check_choice("quantisation", self.quantize, list(WEIGHT_BITS))
        check_choice("type of inputs and outputs", self.io_type, ["float32", "int8"])
        if self.quantize != "int8" and (self.integer_only or self.io_type == "int8"):
            raise Error("--integer-only and --io-type are for int8 activations. Use --quantize int8.")
        if self.quantize not in ("int8", "int4-weights") and self.calibration:
            raise Error("nothing here would use --calibration. Leave it out, or use --quantize int8 or int4-weights.")

    @property
    def is_wanted(self) -> bool:
        return bool(self.quantize) or self.memory_budget is not None

    def applied(
        self, source: Module, to_core: Callable[[Module], Module], target: str, threads: int | None = None
    ) -> Module:
        """`source` as core for a back end or a kind of file. The result must not be optimised again."""
        if self.io_type == "int8" and target not in ("tflite", "c", "mlir"):
            raise Error(f"the {target} target cannot say what int8 inputs stand for. Leave out --io-type int8.")

        def quantized(form: Module) -> Module:
            module = to_core(form)
            self._quantize(module, int8_throughout=target == "tflite")
            return module

        if self.memory_budget is None:
            return quantized(source)
        from tfkiln.budgeting import Budget

        return Budget(self.memory_budget, self.bounds, target, threads).fit(source, quantized)

    def _quantize(self, module: Module, int8_throughout: bool) -> None:
        if self.quantize:
            from tfkiln.runtime.quantization import quantize

            how: dict[str, Any] = {"integer_only": self.integer_only, "io_type": self.io_type}
            quantize(module, self.quantize, self.calibration, throughout=int8_throughout, **how)
