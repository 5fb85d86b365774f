"""Runs an exported StableHLO file as any consumer would: by its attributes, with shapes refined for each call."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir
from jaxlib import _jax

from tfkiln.backends.xla.client import Devices
from tfkiln.errors import Error
from tfkiln.ir import Array, TensorType
from tfkiln.ir.dtypes import DTYPES
from tfkiln.passes.randomness import fresh_seed

_DTYPES = {dtype.mlir: dtype for dtype in DTYPES if dtype.is_numeric}


class ExportedModule:
    def __init__(self, path: Path) -> None:
        self._context, self._variables, data = mlir.make_ir_context(), dict[str, Array](), path.read_bytes()
        try:
            is_text = data.startswith(b"module")
            module = (
                ir.Module.parse(data, self._context)
                if is_text
                else stablehlo.deserialize_portable_artifact(self._context, data)
            )
        except (ir.MLIRError, ValueError) as error:
            raise Error(f"{path} is not valid StableHLO. Convert the model again.") from error
        self._module, self._functions = module, {function.sym_name.value: function for function in module.body}
        self.signatures = {
            function.attributes["tfkiln.signature"].value: name
            for name, function in self._functions.items()
            if "tfkiln.signature" in function.attributes
        }
        for name in ("saved_state", "initializer"):
            if name in self._functions:
                self.call(name, {})

    def call(self, name: str, feed: Mapping[str, Array]) -> dict[str, Array]:
        function, sources = self._functions[name], {"tfkiln.input": feed, "tfkiln.variable": self._variables}
        arguments = [
            next((values[notes[role].value] for role, values in sources.items() if role in notes), fresh_seed())
            for notes in (function.attributes["arg_attrs"] if function.type.inputs else ())
        ]
        results = list(zip(function.attributes["res_attrs"], self._run(function, arguments), strict=True))
        for notes, status in results:
            if "tfkiln.status" in notes and status:
                raise Error(notes["tfkiln.status"][int(status) - 1].value if status > 0 else "a list outgrew --bound.")
        sizes = {notes["tfkiln.size"].value: int(size) for notes, size in results if "tfkiln.size" in notes}

        def with_role(role: str) -> dict[str, Array]:
            return {notes[role].value: _unpadded(x, notes, sizes) for notes, x in results if role in notes}

        self._variables |= with_role("tfkiln.variable")
        return with_role("tfkiln.output")

    def _run(self, function: Any, arguments: Sequence[Array]) -> list[Array]:
        if isinstance(first := function.entry_block.operations[0], func.CallOp):  # It is the twin of another signature.
            function = self._functions[first.callee.value]
        with self._context, ir.Location.unknown():
            try:
                refined = _jax.mlir.refine_polymorphic_shapes(
                    mlir.module_to_bytecode(_with_shapes(function, arguments)), True, True
                )
            except RuntimeError as error:
                raise Error(f"StableHLO refuses inputs that the model takes: {error}") from error
            module = ir.Module.parse(refined)
            type = ir.SymbolTable(module.operation)["main"].type
            run = Devices().compile(str(module), _types(type.inputs), _types(type.results), (), ())
        return run(*arguments)


def _with_shapes(function: Any, arguments: Sequence[Array]) -> Any:
    """A module whose `main` takes exactly these shapes and calls `function`."""
    module, open_types, results = ir.Module.create(), function.type.inputs, function.type.results
    types = [ir.RankedTensorType.get(x.shape, type.element_type) for x, type in zip(arguments, open_types, strict=True)]
    with ir.InsertionPoint(module.body):
        callee, main = function.clone(), func.FuncOp("main", (types, results))
    callee.attributes["sym_name"] = ir.StringAttr.get("open")
    callee.attributes["sym_visibility"] = ir.StringAttr.get("private")
    with ir.InsertionPoint(main.add_entry_block()):
        operands = list(map(stablehlo.convert, open_types, main.arguments))
        func.ReturnOp(func.CallOp(results, "open", operands).results)
    return module


def _types(types: Sequence[Any]) -> list[TensorType]:
    return [TensorType(_DTYPES[str(type.element_type)], tuple(type.shape)) for type in types]


def _unpadded(x: Array, notes: Any, sizes: Mapping[str, int]) -> Array:
    dims = notes["tfkiln.shape"].value[1:-1].split(", ") if sizes and "tfkiln.shape" in notes else []
    return np.asarray(x[tuple(slice(sizes.get(dim)) for dim in dims[: x.ndim])])
