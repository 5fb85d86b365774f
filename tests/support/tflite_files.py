"""`.tflite` files put together operator by operator, and a comparison of the reader with LiteRT on them."""

from dataclasses import dataclass

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import tfkiln
from tfkiln.formats.flatbuffer_model import encode, write_model
from tfkiln.formats.flatbuffer_tflite import BUILTINS, OPTIONS_OF, SCHEMA


@dataclass(eq=False)
class T:
    """A tensor: a constant if it has `data`, and otherwise a result, unless it is `fed` or is a layer's `state`."""

    shape: tuple = ()
    dtype: str = "float32"
    data: np.ndarray | None = None
    fed: np.ndarray | None = None
    scale: object = None
    zero_point: int = 0
    state: bool = False
    name: str = ""


def constant(value, dtype=None, **grid):
    array = _array(value, dtype)
    return T(array.shape, array.dtype.name, data=array, **grid)


def fed(value, dtype=None, **grid):
    array = _array(value, dtype)
    return T(array.shape, "string" if array.dtype.kind == "S" else array.dtype.name, fed=array, **grid)


def _array(value, dtype):
    """Python's numbers are 32 bits wide."""
    array = np.asarray(value, dtype)
    is_plain = dtype is None and not isinstance(value, np.ndarray)
    return array.astype({"i": "int32", "f": "float32"}.get(array.dtype.kind, array.dtype)) if is_plain else array


class File:
    def __init__(self, path):
        self.path, self.codes, self.buffers, self.subgraphs, self.feed = path, [], [], [], {}

    def subgraph(self, operators, inputs=None, outputs=None):
        """Each operator is its kind, inputs, outputs and options. A custom operator's options are bytes."""
        tensors = list(
            dict.fromkeys([*(inputs or ()), *(t for _, *sides, _ in operators for side in sides for t in side if t)])
        )
        inputs = inputs or [tensor for tensor in tensors if tensor.fed is not None]
        if not self.subgraphs:
            self.feed = {tensor.name or f"t{tensors.index(tensor)}": tensor.fed for tensor in inputs}

        def numbers(side):
            return [tensors.index(tensor) if tensor else -1 for tensor in side]

        self.subgraphs.append(
            {
                "tensors": [self._tensor(tensor, f"t{at}") for at, tensor in enumerate(tensors)],
                "inputs": numbers(inputs),
                "outputs": numbers(outputs or operators[-1][2]),
                "operators": [
                    {"inputs": numbers(read), "outputs": numbers(made), **self._operator(kind, options)}
                    for kind, read, made, options in operators
                ],
            }
        )
        return self

    def _tensor(self, tensor, name):
        table = {"name": tensor.name or name, "shape": tensor.shape, "type": tensor.dtype, "is_variable": tensor.state}
        if tensor.data is not None:
            self.buffers.append(encode(tensor.data))
            table["buffer"] = len(self.buffers)
        if tensor.scale is not None:
            scales = np.ravel(tensor.scale)
            table["quantization"] = {"scale": scales, "zero_point": [tensor.zero_point] * scales.size}
        return table

    def _operator(self, kind, options):
        code = BUILTINS.index(kind if kind in BUILTINS else "custom")
        entry = {"builtin_code": code, "deprecated_builtin_code": min(code, 127), "version": 1}
        self.codes.append(entry if kind in BUILTINS else entry | {"custom_code": kind})
        table = {"opcode_index": len(self.codes) - 1}
        if isinstance(options, bytes):
            return table | {"custom_options": np.frombuffer(options, np.uint8)}
        if kind not in OPTIONS_OF:
            return table
        union = "builtin_options" if OPTIONS_OF[kind] in SCHEMA.unions["BuiltinOptions"] else "builtin_options_2"
        return table | {union: (OPTIONS_OF[kind], options)}

    def write(self, packed=(), **tables):
        write_model(
            {"operator_codes": self.codes, "subgraphs": self.subgraphs, **tables}, self.buffers, self.path, packed
        )
        return self.path

    def same_as_litert(self, tolerance=1e-5, backend="reference", xnnpack=False):
        """Over two calls, so that state shows."""
        ours, theirs = tfkiln.load(self.write()).compile(backend), by_position(self.path, xnnpack)
        for _ in range(2):
            for got, wanted in zip(ours(self.feed).values(), theirs(*self.feed.values()), strict=True):
                assert np.shape(got) == wanted.shape
                if wanted.dtype.kind == "f":
                    np.testing.assert_allclose(got, wanted, tolerance, tolerance)
                else:
                    assert np.asarray(got).tolist() == wanted.tolist()


def by_position(path, xnnpack=True):
    """Calls the first subgraph as an app does."""
    resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    litert = Interpreter(str(path), experimental_op_resolver_type=resolver)
    litert.allocate_tensors()

    def call(*arrays):
        for details, array in zip(litert.get_input_details(), arrays, strict=True):
            litert.set_tensor(details["index"], array)
        litert.invoke()
        return [litert.get_tensor(details["index"]) for details in litert.get_output_details()]

    return call
