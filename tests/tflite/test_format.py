"""The flatbuffer, against LiteRT's generated schema."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as generated
from support.core_semantics import normal
from support.litert import module_of, runner

import tfkiln
from tfkiln import core
from tfkiln.analysis.memory import ORDERED
from tfkiln.backends.tflite.target import TFLite
from tfkiln.formats import flatbuffer_model
from tfkiln.formats.flatbuffer_tflite import BUILTINS, SCHEMA, TENSOR_TYPES

WEIGHTS = normal(300)


def twice_weighted(b, x):
    return [x * b.constant(WEIGHTS), x + b.constant(WEIGHTS), x - normal(1, 300)]


def test_codes_and_slots_are_those_of_the_generated_schema():
    assert [getattr(generated.BuiltinOperator, name.upper()) for name in BUILTINS] == list(range(len(BUILTINS)))
    assert [getattr(generated.TensorType, name.upper()) for name in TENSOR_TYPES] == list(range(len(TENSOR_TYPES)))
    for union, tags in SCHEMA.unions.items():
        assert tags == {name: getattr(getattr(generated, union), name) for name in tags}

    class Recorder:
        def __getattr__(self, method):
            return lambda slot, *_: setattr(self, "slot", slot)

    for table in SCHEMA.tables:
        for field in SCHEMA.fields(table):
            getattr(generated, f"{table}Add{field.name.title().replace('_', '')}")(recorder := Recorder(), 0)
            assert recorder.slot == field.slot, (table, field.name)


def test_buffers_are_shared_and_aligned_and_the_bytes_repeat(path):
    TFLite().write(module_of(twice_weighted, WEIGHTS, open_axes=False), path)
    data = path.read_bytes()
    assert data.count(WEIGHTS.tobytes()) <= 2 and data.index(WEIGHTS.tobytes()) % flatbuffer_model.ALIGNMENT == 0
    TFLite().write(module_of(twice_weighted, WEIGHTS, open_axes=False), path)
    assert path.read_bytes() == data


def test_a_file_too_large_for_offsets_has_its_buffers_outside(path, monkeypatch):
    monkeypatch.setattr(flatbuffer_model, "LARGEST_FLATBUFFER", 1000)
    TFLite().write(module_of(twice_weighted, WEIGHTS), path)
    assert generated.Model.GetRootAs(path.read_bytes()).Buffers(1).Offset() > 1
    np.testing.assert_array_equal(runner(path)(WEIGHTS)[0], WEIGHTS * WEIGHTS)
    np.testing.assert_array_equal(tfkiln.load(path).compile("reference")(x0=WEIGHTS)["y0"], WEIGHTS * WEIGHTS)


@pytest.mark.parametrize("kept", [0, 6, 40, 400, -900])
def test_a_file_cut_short_is_refused(path, kept):
    TFLite().write(module_of(twice_weighted, WEIGHTS), path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(tfkiln.Error):
        tfkiln.load(path).compile("reference")


def test_an_order_that_was_chosen_for_memory_is_pinned(path):
    module = module_of(lambda b, x: [x * 2, core.reverse(x, [0]), x + 1], WEIGHTS, open_axes=False)
    TFLite().write(module, path)
    assert [entry["name"] for entry in flatbuffer_model.read_model(path)[0]["metadata"]] == ["min_runtime_version"]
    for function in module.functions.values():
        function.attrs[ORDERED] = True
    TFLite().write(module, path)
    model, buffers = flatbuffer_model.read_model(path)
    # The version, one subgraph, and two edges, whose ends are doubled.
    assert buffers[model["metadata"][0]["buffer"]].tolist() == [1, 1, 2, 0, 2, 2, 4]
    np.testing.assert_array_equal(runner(path)(WEIGHTS)[2], WEIGHTS + 1)
