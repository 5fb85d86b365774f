"""Signatures, variables, tables and assets, against TensorFlow's own loaders."""

import numpy as np
import pytest
import tensorflow as tf
from support.eager import EagerModule
from support.graphs import ref_variable, session, tf1_graph, v1

from tfkiln.errors import Error
from tfkiln.formats.protos import parse_binary
from tfkiln.importers import import_model
from tfkiln.ir import OPEN

X = np.float32([[1, 2, 3]])
ROWS = tf.TensorSpec([None, 3], tf.float32, "x")
WORDS = tf.TensorSpec([None], tf.string, "words")


@pytest.fixture(scope="module")
def tf2_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tf2")
    (folder / "words.txt").write_text("a\nb\nc\n")
    model = tf.Module()
    model.scale, model.count = tf.Variable([1.0, 2, 3], name="same"), tf.Variable(5, name="same")
    model.fixed = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(folder / "words.txt"), tf.string, -2, tf.int64, -1), -1
    )
    model.learned = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    model.learned.insert(["b"], tf.constant([40], tf.int64))
    signatures = {
        "serving_default": tf.function(lambda x: {"y": x * model.scale}, input_signature=[ROWS]),
        "count": tf.function(lambda: {"count": model.count.assign_add(1)}, input_signature=[]),
        "look_up": tf.function(
            lambda words: {"ids": model.fixed[words] + model.learned[words]}, input_signature=[WORDS]
        ),
    }
    tf.saved_model.save(model, str(folder / "model"), signatures)
    return folder / "model"


def test_all_signatures_share_one_state(tf2_model):
    module = import_model(tf2_model)
    run = EagerModule(module)
    assert run({"x": X})["y"].tolist() == [[1, 4, 9]]
    assert [run({}, "count")["count"] for _ in range(2)] == [6, 7]
    assert run({"words": ["b", "c", "z"]}, "look_up")["ids"].tolist() == [41, 1, -2]
    assert module.assets == [tf2_model / "assets" / "words.txt"]


def test_one_signature_brings_only_its_own_state(tf2_model):
    module = import_model(tf2_model, signature="serving_default")
    (variable,) = module.variables.values()
    assert variable.checkpoint_key == "scale/.ATTRIBUTES/VARIABLE_VALUE"
    assert module.initializer is None
    assert module.functions[module.signatures["serving_default"].function].arguments[0].type.dims == (OPEN, 3)


def test_wrong_names_get_suggestions(tf2_model):
    with pytest.raises(Error, match=r"Did you mean 'look_up'\? It has: count, look_up, serving_default"):
        import_model(tf2_model, signature="lookup")
    with pytest.raises(Error, match=r"Did you mean 'serve'\? Choose one of: --tag serve"):
        import_model(tf2_model, tags=["server"])


def test_keras_3_saves_copies_of_its_variables(tmp_path):
    import keras

    holder = tf.Module()
    holder.model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, bias_initializer="ones")])
    tf.saved_model.save(holder, str(tmp_path), tf.function(lambda x: {"y": holder.model(x)}, input_signature=[ROWS]))
    np.testing.assert_allclose(EagerModule(import_model(tmp_path))({"x": X})["y"], holder.model(X), rtol=1e-6)


def test_anonymous_tables_are_filled(tmp_path):
    model = tf.Module()
    pairs = tf.lookup.KeyValueTensorInitializer(["a"], [1])
    model.fixed = tf.lookup.StaticHashTable(pairs, 0, experimental_is_anonymous=True)
    model.learned = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, 0, experimental_is_anonymous=True)
    model.learned.insert(["b"], [20])
    look_up = tf.function(lambda words: {"ids": model.fixed[words] + model.learned[words]}, input_signature=[WORDS])
    tf.saved_model.save(model, str(tmp_path), look_up)
    assert EagerModule(import_model(tmp_path))({"words": ["a", "b", "c"]})["ids"].tolist() == [1, 20, 0]


def test_a_model_saved_again_after_loading(tf2_model, tmp_path):
    loaded = tf.saved_model.load(str(tf2_model))
    tf.saved_model.save(loaded, str(tmp_path), loaded.signatures)
    assert EagerModule(import_model(tmp_path))({"words": ["b", "z"]}, "look_up")["ids"].tolist() == [41, -2]


def test_sparse_and_ragged_outputs_come_in_parts(tmp_path):
    with tf1_graph() as graph:
        x = v1.placeholder(tf.float32, [None, 3], "x")
        outputs = {"sparse": tf.sparse.from_dense(x - 1), "ragged": tf.RaggedTensor.from_tensor(x, lengths=[2])}
    save_tf1(graph, tmp_path / "model", {"serving_default": ({"x": x}, outputs)})
    results = EagerModule(import_model(tmp_path / "model"))({"x": X})
    assert {name: result.tolist() for name, result in results.items()} == {
        "ragged_0": [1, 2],
        "ragged_1": [0, 2],
        "sparse_indices": [[0, 1], [0, 2]],
        "sparse_values": [1, 2],
        "sparse_dense_shape": [1, 3],
    }


def test_a_model_without_signatures_says_how_to_add_one(tmp_path):
    tf.saved_model.save(tf.Module(), str(tmp_path))
    with pytest.raises(Error, match="without a signature"):
        import_model(tmp_path)


def test_traced_functions_stand_in_for_signatures(tmp_path):
    class Reusable(tf.Module):
        def __init__(self):
            self.first, self.second = tf.Variable([1.0, 2, 3], name="same"), tf.Variable(10.0, name="same")
            self.offset = tf.constant(np.float32([[7, 8, 9]]))
            self.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [4]), -1)

        @tf.function
        def __call__(self, x, training=False):
            return 0 * x if training else x * self.first + self.second + self.offset

        @tf.function
        def describe(self, features, unit):
            return {"id": self.table[features["Word"]], "size": features["size"] * {"m": 1.0, "cm": 100.0}[unit]}

        @tf.function(input_signature=[tf.SparseTensorSpec([None], tf.float32)])
        def sparse(self, x):
            return x.values

    model = Reusable()
    for training in (True, False):
        model.__call__.get_concrete_function(ROWS, training=training)
    for unit in ("m", "cm"):
        model.describe({"size": tf.constant(1.0), "Word": tf.constant("a")}, unit)
    tf.saved_model.save(model, str(tmp_path), signatures={})
    module = import_model(tmp_path)
    assert set(module.signatures) == {"serving_default", "describe_unit_m", "describe_unit_cm"}
    assert "more than dense tensors" in str(module.refused["sparse"])
    run = EagerModule(module)
    np.testing.assert_array_equal(run({"x": X})["output_0"], model(X))
    assert run({"size": np.float32(2), "Word": "a"}, "describe_unit_cm") == {"id": 4, "size": 200}


def test_a_model_is_cut_at_the_layers_inside_its_functions(tmp_path):
    model = tf.Module()
    model.gain, model.unused, model.calls = tf.Variable(2.0), tf.Variable(3.0), tf.Variable(0.0)

    @tf.function(input_signature=[ROWS, tf.TensorSpec([], name="extra")])
    def serve(x, extra):
        with tf.name_scope("net"):
            with tf.name_scope("first"):
                model.calls.assign_add(1.0)
                x = tf.nn.relu(tf.multiply(x, model.gain, name="scaled") - model.calls)
            with tf.name_scope("loop"):
                (x,) = tf.while_loop(lambda x: x[0, 2] < 9, lambda x: [tf.add(x, x, name="double")], [x])
            with tf.name_scope("last"):
                return {"y": x * model.unused + extra}

    tf.saved_model.save(model, str(tmp_path), serve)
    early = import_model(tmp_path, outputs=["first", "net/first/scaled:0"])
    assert (early.signatures["serving_default"].inputs, len(early.variables)) == (("x",), 2)
    results = EagerModule(early)({"x": X})
    assert (results["first"].tolist(), results["net/first/scaled:0"].tolist()) == ([[1, 3, 5]], [[2, 4, 6]])
    late = import_model(tmp_path, inputs=["net/loop"])
    assert late.functions["serving_default"].arguments[0].type.dims == (OPEN, 3)
    assert EagerModule(late)({"net/loop": X, "extra": np.float32(1)})["y"].tolist() == [[4, 7, 10]]
    with pytest.raises(Error, match="inside a loop"):
        import_model(tmp_path, outputs=["net/loop/while/double"])
    with pytest.raises(Error, match="Did you mean 'net/first'"):
        import_model(tmp_path, outputs=["net/frist"])


def save_tf1(graph, folder, signatures, **options):
    info, build = v1.saved_model.build_tensor_info, v1.saved_model.build_signature_def
    with graph.as_default(), session(graph) as running:
        running.run(v1.global_variables_initializer())
        signature_defs = {
            key: build(*({name: info(tensor) for name, tensor in side.items()} for side in sides))
            for key, sides in signatures.items()
        }
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(running, ["serve"], signature_defs, **options)
        builder.save()
        return running.run(list(signatures["serving_default"][1].values()), {"x:0": X})


def test_partitioned_renamed_and_local_variables(tmp_path):
    with tf1_graph() as graph:
        x = v1.placeholder(tf.float32, [None, 3], "x")
        parts = v1.get_variable("parts", [3, 5], partitioner=v1.fixed_size_partitioner(2, axis=1), use_resource=False)
        bias = v1.Variable(tf.random.normal([5]), name="bias", use_resource=True)
        local = ref_variable(bias.read_value() * 2, "local", collections=[v1.GraphKeys.LOCAL_VARIABLES])
        y, shifted = tf.matmul(x, parts) + bias, x[0, 0] + local - 2 * bias
        saver = v1.train.Saver({"parts": parts, "another_name": bias}, sharded=True)
    signatures = {"serving_default": ({"x": x}, {"y": y}), "local": ({"x": x}, {"y": shifted})}
    (expected,) = save_tf1(graph, tmp_path / "model", signatures, saver=saver)
    module = import_model(tmp_path / "model")
    assert module.variables["bias"].checkpoint_key == "another_name"
    run = EagerModule(module)
    np.testing.assert_allclose(run({"x": X})["y"], expected, rtol=1e-6)
    np.testing.assert_allclose(run({"x": X}, "local")["y"], np.ones(5), atol=1e-5)


def test_a_hub_module_has_no_saver_and_no_tag(tmp_path):
    with tf1_graph() as graph:
        x = v1.placeholder(tf.float32, [None, 3], "x")
        y = x @ v1.get_variable("parts", [3, 5], partitioner=v1.fixed_size_partitioner(2), use_resource=False)
    (expected,) = save_tf1(graph, tmp_path / "model", {"serving_default": ({"x": x}, {"y": y})})
    file = tmp_path / "model" / "saved_model.pb"
    model = parse_binary("SavedModel", file.read_bytes())
    model.meta_graphs[0].ClearField("saver_def")
    model.meta_graphs[0].meta_info_def.ClearField("tags")
    model.meta_graphs.add().meta_info_def.tags.append("train")
    file.write_bytes(model.SerializeToString())
    np.testing.assert_allclose(EagerModule(import_model(file))({"x": X})["y"], expected, rtol=1e-6)


def test_defaults_aliases_and_a_refused_signature(tmp_path):
    with tf1_graph() as graph:
        x, gain = v1.placeholder(tf.float32, [None, 3], "x"), v1.placeholder_with_default(2.0, [], "gain")
        hidden = tf.add(x, 1, "hidden")
        y, orphan = hidden * gain, x + v1.placeholder(tf.float32, name="forgotten")
    signatures = {"serving_default": ({"x": x, "gain": gain}, {"y": y, "also": y}), "bad": ({"x": x}, {"y": orphan})}
    save_tf1(graph, tmp_path / "model", signatures)
    module = import_model(tmp_path / "model")
    assert "forgotten:0" in str(module.refused["bad"])
    run = EagerModule(module)
    assert run({"x": X})["also"].tolist() == [[4, 6, 8]]
    assert run({"x": X, "gain": 1.0})["y"].tolist() == [[2, 3, 4]]
    cut = import_model(tmp_path / "model", inputs=["hidden:0"], outputs=["y"])
    assert cut.signatures["serving_default"].inputs == ("hidden:0", "gain")
    assert EagerModule(cut)({"hidden:0": X})["y"].tolist() == [[2, 4, 6]]


def test_a_default_that_follows_another_input_is_no_constant(tmp_path):
    with tf1_graph() as graph:
        x, gain = v1.placeholder(tf.float32, [None, 3], "x"), v1.placeholder_with_default(2.0, [], "gain")
        offset = v1.placeholder_with_default(gain, [], "offset")
        y = x * gain + offset
    save_tf1(graph, tmp_path / "model", {"serving_default": ({"x": x, "gain": gain, "offset": offset}, {"y": y})})
    assert list(import_model(tmp_path / "model").signatures["serving_default"].defaults) == ["gain"]


def test_a_table_from_before_resources(tmp_path):
    with tf1_graph() as graph:
        x = v1.placeholder(tf.float32, [None, 3], "x")
        table = tf.raw_ops.HashTable(key_dtype=tf.int64, value_dtype=tf.float32)
        fill = tf.raw_ops.InitializeTable(table_handle=table, keys=np.int64([1, 3]), values=[10.0, 30.0])
        y = tf.raw_ops.LookupTableFind(table_handle=table, keys=tf.cast(x, tf.int64), default_value=0.0)
        main_op = tf.group(fill)
    save_tf1(
        graph, tmp_path / "model", {"serving_default": ({"x": x}, {}), "find": ({"x": x}, {"y": y})}, main_op=main_op
    )
    assert EagerModule(import_model(tmp_path / "model"))({"x": X}, "find")["y"].tolist() == [[10, 0, 30]]


@pytest.mark.parametrize("name", ["", "run-2", "run-2.meta", "run-2.index"])
def test_a_training_folder(tmp_path, name):
    with tf1_graph() as graph, session(graph) as running:
        weight = ref_variable(tf.random.normal([3]), "weight")
        y = tf.multiply(v1.placeholder(tf.float32, [None, 3], "x"), weight, "y")
        v1.train.AdamOptimizer().minimize(y)
        saver = v1.train.Saver()
        for step in (1, 2):
            running.run(v1.global_variables_initializer())
            saver.save(running, str(tmp_path / "run"), step)
        expected = running.run(y, {"x:0": X})
    np.testing.assert_array_equal(EagerModule(import_model(tmp_path / name))({"x:0": X})["y:0"], expected)
