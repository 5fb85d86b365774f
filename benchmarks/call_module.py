"""Runs an exported StableHLO file in a consumer that has none of tfkiln's code: TensorFlow's XlaCallModule."""

import re

import numpy as np
import tensorflow as tf
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jaxlib.mlir.dialects import stablehlo
from tensorflow.compiler.tf2xla.python import xla

from tfkiln.ir.dtypes import DTYPES

_TF_DTYPES = {dtype.mlir: tf.as_dtype(dtype.tf_number) for dtype in DTYPES if dtype.is_numeric}


def call_module(path, *arrays, function="main"):
    """Verifies the file with jaxlib first."""
    with mlir.make_ir_context() as context:
        data = path.read_bytes()
        is_text = data.startswith(b"module")
        module = ir.Module.parse(data.decode()) if is_text else stablehlo.deserialize_portable_artifact(context, data)
        assert module.operation.verify()
        entry = ir.SymbolTable(module.operation)[function]
        types = [ir.RankedTensorType(type) for type in entry.type.results]
        shapes = [[None if size < 0 else size for size in type.shape] for type in types]
        dtypes = [_TF_DTYPES[str(type.element_type)] for type in types]
        if is_text:
            ir.SymbolTable(module.operation)["main"].attributes["sym_name"] = ir.StringAttr.get("default")
            entry.attributes["sym_name"] = ir.StringAttr.get("main")
            for other in list(module.body):
                if other != entry:
                    other.erase()
            data = stablehlo.serialize_portable_artifact(module, "1.8.0")
    results = xla.call_module(
        list(map(tf.constant, arrays)), version=9, module=data, Tout=dtypes, Sout=shapes, platforms=["CPU"]
    )
    return [np.asarray(result) for result in results]


def call_by_name(path, feed):
    """Calls `main` of a text file that has no variables and no padded outputs."""
    with path.open() as file:
        header = next(line for line in file if '@"main"' in line)
    inputs, outputs = (re.findall(f'tfkiln.{role} = "(.*?)"', header) for role in ("input", "output"))
    results = call_module(path, *(feed[name] for name in inputs))
    assert not any(results[len(outputs) :]), "a check failed"
    return dict(zip(outputs, results, strict=False))
