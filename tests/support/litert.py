"""Core functions as `.tflite` files, and a look inside those."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from support.core_programs import assert_same, executable, traced
from tfkiln.backends.tflite.target import TFLite
from tfkiln.formats.flatbuffer_model import read_model
from tfkiln.formats.flatbuffer_tflite import BUILTINS
from tfkiln.ir import Module, Signature


def module_of(program, *arrays, open_axes=True):
    function = traced(program, *arrays, open_axes=open_axes)
    names = tuple(f"x{i}" for i in range(len(arrays))), tuple(f"y{i}" for i in range(len(function.results)))
    return Module({function.name: function}, {"serving_default": Signature(function.name, *names)})


def runner(path, key=None, resolver=OpResolverType.AUTO):
    """Takes the arguments, and gives the results, of a module from `module_of`."""
    run = Interpreter(str(path), experimental_op_resolver_type=resolver).get_signature_runner(key)

    def call(*arrays):
        results = run(**{f"x{i}": np.asarray(x) for i, x in enumerate(arrays)})
        return [results[f"y{i}"] for i in range(len(results))]

    return call


def same_on_litert(path, program, *arrays, also=(), open_axes=True, tolerance=1e-5, **options):
    """Gives the operators of the file."""
    TFLite(**options).write(module_of(program, *arrays, open_axes=open_axes), path)
    ours, reference = runner(path), executable(program, *arrays, backend="reference", open_axes=open_axes)
    for call in (arrays, *also):
        assert_same(ours(*call), reference.call(*map(np.asarray, call)), tolerance)
    return operators(path)


def operators(path):
    model, _ = read_model(path)
    kinds = [code["custom_code"] or BUILTINS[code["builtin_code"]] for code in model["operator_codes"]]
    return [kinds[op["opcode_index"]] for subgraph in model["subgraphs"] for op in subgraph["operators"]]
