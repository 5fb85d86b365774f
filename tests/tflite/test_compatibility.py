"""What apps and older runtimes rely on in a file, beside its results."""

import zipfile
from functools import reduce
from operator import add

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from support.core_semantics import normal
from support.litert import module_of, runner
from support.tflite_files import File, T, by_position, fed

import tfkiln
from tfkiln import core
from tfkiln.backends.tflite.target import TFLite
from tfkiln.formats.flatbuffer_model import read_model
from tfkiln.ir import Signature
from tfkiln.reports.inspection import as_text, inspect
from tfkiln.runtime.quantization import quantize


@pytest.fixture
def published(tmp_path):
    """Its signature lists the tensors in another order than its subgraph, and neither is alphabetical."""
    z, a = fed([4, 8], "uint8", scale=0.5, zero_point=2, name="main_z:0"), fed([1.0, 2], name="main_a:0")
    real, q, p = T((2,), name="real"), T((2,), name="call:1"), T((2,), "int8", scale=0.25, zero_point=-3, name="call:0")
    operators = [("dequantize", [z], [real], {}), ("sub", [real, a], [q], {}), ("quantize", [a], [p], {})]
    file = File(tmp_path / "published.tflite").subgraph(operators, [z, a], [q, p])
    file.buffers += [np.frombuffer(data, np.uint8) for data in (b"describes the ends", b"the owner's", b"offsets")]
    names = "TFLITE_METADATA", "licence", "OfflineMemoryAllocation"
    ends = {"inputs": {"a": 1, "z": 0}, "outputs": {"p": 4, "q": 3}}
    sides = {side: [{"name": name, "tensor_index": at} for name, at in named.items()] for side, named in ends.items()}
    metadata = [{"name": name, "buffer": at} for at, name in enumerate(names, 1)]
    return file.write(
        [("labels.txt", b"cat\ndog")], metadata=metadata, signature_defs=[sides | {"signature_key": "main"}]
    )


def metadata_of(path):
    model, buffers = read_model(path)
    return {entry["name"]: buffers[entry["buffer"]].tobytes() for entry in model["metadata"]}


def test_a_converted_file_can_stand_in_for_its_source(published, path):
    def outside(path):
        litert, (signature,) = Interpreter(str(path)), read_model(path)[0]["signature_defs"]
        ends = [(x["name"], x["quantization"]) for x in litert.get_input_details() + litert.get_output_details()]
        results = [x.tolist() for x in by_position(path)(np.uint8([4, 8]), np.float32([1, 2]))]
        return ends, results, [end["name"] for end in signature["inputs"] + signature["outputs"]]

    tfkiln.load(published).convert(path)
    assert outside(path) == outside(published)
    assert metadata_of(path).keys() == {"TFLITE_METADATA", "licence", "min_runtime_version"}
    assert metadata_of(path)["licence"] == b"the owner's"
    with zipfile.ZipFile(path) as archive:
        assert archive.read("labels.txt") == b"cat\ndog"


def test_a_cut_file_drops_the_description_of_the_old_ends(published, path):
    tfkiln.load(published, outputs=["real"]).convert(path)
    assert metadata_of(path).keys() == {"licence", "min_runtime_version"}


def embed_and_project(b, ids):
    return core.relu(core.matmul(core.gather(b.constant(normal(50, 64)), ids), b.constant(normal(64, 32))) + normal(32))


@pytest.mark.parametrize(("mode", "release"), [("fp16", "2.13"), ("int8-weights", "2.8"), ("int4-weights", "2.21")])
def test_the_oldest_runtime_for_narrow_weights(path, mode, release):
    ids = np.int32([3, 49, 0])
    module = module_of(embed_and_project, ids, open_axes=False)
    quantize(module, mode)
    TFLite().write(module, path)
    assert f"TensorFlow Lite {release}, or later" in as_text(inspect(tfkiln.load(path), None, {}))
    assert metadata_of(path)["min_runtime_version"].rstrip(b"\0") == f"{release}.0".encode()
    wanted = np.maximum(normal(50, 64)[ids] @ normal(64, 32) + normal(32), 0)
    np.testing.assert_allclose(runner(path)(ids)[0], wanted, atol=3 if mode == "int4-weights" else 0.4)


@pytest.mark.parametrize("terms", [1, 2])
def test_an_int8_layer_or_sum_with_a_narrow_output_loads(path, terms):
    def program(b, x):
        return core.clamp(reduce(add, (core.matmul(x, b.constant(matrix)) for matrix in weights)), 0, 6)

    x, weights = normal(16, 64) * 1e7, normal(terms, 64, 32)
    module = module_of(program, x, open_axes=False)
    quantize(module, "int8", [{"x0": x}], reach="throughout")
    TFLite().write(module, path)
    assert np.mean(abs(runner(path)(x)[0] - (x @ weights.sum(0)).clip(0, 6)) < 0.1) > 0.95


def test_signatures_share_weights_that_each_has_computed(path):
    def scaled(change):
        weights = normal(64, 64) * 2
        weights[5, 7] += change
        return module_of(lambda b, x: core.matmul(x, b.constant(weights)), normal(1, 64), open_axes=False)

    module = scaled(0)
    for key, change in (("same", 0), ("other", 1)):
        (function,) = scaled(change).functions.values()
        module.signatures[key] = Signature(module.add(function).name, ("x0",), ("y0",))
    TFLite().write(module, path)
    assert path.stat().st_size // (64 * 64 * 4) == 2
    difference = runner(path, "other")(np.ones((1, 64), "f4"))[0] - runner(path, "same")(np.ones((1, 64), "f4"))[0]
    np.testing.assert_allclose(difference[0], np.eye(64)[7], atol=1e-4)
