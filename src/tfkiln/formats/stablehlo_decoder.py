"""The program that `stablehlo.py` runs: StableHLO on its input, and its functions pickled on its output.

An op is a dict of `name`, `scope`, `operands`, `results`, `attrs` and `blocks`, and a block is a dict of `arguments`
and `ops`. A value is defined as (number, element type, shape) and used by its number. An open size is None.
"""

import pickle
import re
import sys
from typing import Any

import ml_dtypes
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, sdy, stablehlo

_DIMENSION_NUMBERS = {
    "#stablehlo.dot<": stablehlo.DotDimensionNumbers,
    "#stablehlo.conv<": stablehlo.ConvDimensionNumbers,
    "#stablehlo.gather<": stablehlo.GatherDimensionNumbers,
    "#stablehlo.scatter<": stablehlo.ScatterDimensionNumbers,
}
_READ_FROM_TEXT = {
    "bf16": (ml_dtypes.bfloat16, ml_dtypes.bfloat16),
    "complex<f32>": (np.complex64, np.float32),
    "complex<f64>": (np.complex128, np.float64),
}
"""The types whose constants jaxlib cannot give as arrays, each with the type of its parts."""


class Decoder:
    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}

    def op(self, op: Any) -> dict[str, Any]:
        scope = re.match(r'loc\("([^"]*)"', str(op.location))
        return {
            "name": op.name,
            "scope": scope[1] if scope else "",
            "operands": [self._numbers[value] for value in op.operands],
            "results": list(map(self._defined, op.results)),
            "attrs": _attributes(op),
            "blocks": [self._block(block) for region in op.regions for block in region],
        }

    def _block(self, block: Any) -> dict[str, Any]:
        arguments = list(map(self._defined, block.arguments))
        return {"arguments": arguments, "ops": [self.op(op.operation) for op in block]}

    def _defined(self, value: Any) -> tuple[int, str, list[int | None]]:
        number = self._numbers[value] = len(self._numbers)
        if not isinstance(value.type, ir.RankedTensorType):
            return number, str(value.type), []
        return number, str(value.type.element_type), [size if size >= 0 else None for size in value.type.shape]


def _attributes(op: Any) -> dict[str, Any]:
    if op.name == "stablehlo.constant" and (dtypes := _READ_FROM_TEXT.get(str(op.result.type.element_type))):
        return {"value": _parsed(op.get_asm(use_local_scope=True, assume_verified=True), *dtypes)}
    return {name: _attribute(op.attributes[name]) for name in op.attributes}


def _attribute(attribute: Any) -> Any:
    if isinstance(attribute, ir.DenseElementsAttr):
        return _array(attribute)
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes.decode(errors="replace")
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.FlatSymbolRefAttr):
        return attribute.value
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return list(attribute)
    if isinstance(attribute, ir.ArrayAttr):
        return list(map(_attribute, attribute))
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: _attribute(entry.attr) for entry in attribute}
    text = str(attribute)
    for opening, kind in _DIMENSION_NUMBERS.items():
        if text.startswith(opening):
            fields = [name for name, member in vars(kind).items() if isinstance(member, property)]
            return {name: getattr(kind(attribute), name) for name in fields}
    choice = re.fullmatch(r"#stablehlo<\w+ (\w+)>", text)
    return choice[1] if choice else text


def _array(attribute: Any) -> Any:
    """Only its elements, in order, are sure to be right. A splat stays one element."""
    if attribute.is_splat:
        scalar = ir.RankedTensorType.get([], attribute.type.element_type)
        attribute = ir.DenseElementsAttr.get_splat(scalar, attribute.get_splat_value())
    return np.array(attribute)


def _parsed(text: str, dtype: Any, part: Any) -> Any:
    """A long constant is printed as its bytes in hexadecimal, and so is a number that is not finite."""
    body = text.partition("dense<")[2].rpartition("> : ")[0]
    if body.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(body[3:-1]), dtype)
    bits, words = f"u{np.dtype(part).itemsize}", re.findall(r"[^\s,\[\]()]+", body)
    parts = [np.array(int(word, 16), bits).view(part) if "x" in word else float(word) for word in words]
    return np.array(parts, part).view(dtype)


def main() -> None:
    data, registry = sys.stdin.buffer.read(), ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    with ir.Context() as context, ir.Location.unknown():
        context.append_dialect_registry(registry)
        for dialect in (stablehlo, chlo, sdy):
            dialect.register_dialect(context)
        is_bytecode = data.startswith(b"ML\xefR")
        module = stablehlo.deserialize_portable_artifact(context, data) if is_bytecode else ir.Module.parse(data)
        module.operation.verify()
        functions = [Decoder().op(op.operation) for op in module.body if op.operation.name == "func.func"]
    pickle.dump(functions, sys.stdout.buffer)


if __name__ == "__main__":
    main()
