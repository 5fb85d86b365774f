"""Core functions built by hand, and a comparison of a back end with the reference on them."""

import numpy as np

from tfkiln.backends.table import backend_named
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Block, Function, Module, Region, TensorType
from tfkiln.ir.dims import symbol
from tfkiln.ir.dtypes import dtype_of
from tfkiln.ir.verifier import verify_function
from tfkiln.runtime.host import Host


def traced(program, *arrays, open_axes=True):
    """`program` takes a builder and tensors. With `open_axes`, each size of each argument is a symbol of its own."""
    types = [
        TensorType(dtype_of(x), tuple(symbol(f"n{i}_{axis}") for axis in range(x.ndim)) if open_axes else x.shape)
        for i, x in enumerate(map(np.asarray, arrays))
    ]
    b = Builder(Function("program", Region(Block(types))))
    results = program(b, *map(b.wrap, b.function.arguments))
    b.insert("func.return", [results] if isinstance(results, Tensor) else results)
    verify_function(b.function)
    return b.function


def executable(program, *arrays, backend="xla", open_axes=True, **options):
    function = traced(program, *arrays, open_axes=open_axes)
    return backend_named(backend, **options).compile(function, Host(Module()).kernel)


def same_as_reference(program, *arrays, also=(), backend="xla", open_axes=True, tolerance=1e-5, **options):
    """Gives the executable. `also` holds more tuples of arguments."""
    ours = executable(program, *arrays, backend=backend, open_axes=open_axes, **options)
    reference = executable(program, *arrays, backend="reference", open_axes=open_axes)
    for call in (arrays, *also):
        arguments = [np.asarray(x) for x in call]
        assert_same(ours.call(*arguments), reference.call(*arguments), tolerance)
    return ours


def assert_same(results, expected, tolerance=1e-5):
    for index, (got, want) in enumerate(zip(results, expected, strict=True)):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), f"result {index}"
        if want.dtype.kind in "fc":
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, err_msg=f"result {index}")
        else:
            np.testing.assert_array_equal(got, want, err_msg=f"result {index}")
