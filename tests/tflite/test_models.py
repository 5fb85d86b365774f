"""Whole models: state, tables, LSTMs, ranks and the ops that are not built in."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers
from support.harness import assert_close, normal
from support.litert import operators

import tfkiln
from tfkiln.formats.flatbuffer_model import read_model


def saved(folder, root, **functions):
    """Each function comes with the specs of its arguments."""
    signatures = {key: tf.function(f).get_concrete_function(*specs) for key, (f, *specs) in functions.items()}
    tf.saved_model.save(root, str(folder / "saved"), signatures)
    return tfkiln.load(folder / "saved")


@pytest.fixture(scope="module")
def regression(tmp_path_factory):
    root = tf.Module()
    root.w = tf.Variable(tf.zeros([3, 1]), name="w")

    def train(x, y):
        tf.debugging.assert_non_negative(tf.reduce_sum(x) + 100)
        root.w.assign_sub(tf.matmul(x, x @ root.w - y, transpose_a=True) / 16)
        return {"w": root.w + 0}

    x, y = tf.TensorSpec([None, 3], name="x"), tf.TensorSpec([None, 1], name="y")
    return saved(
        tmp_path_factory.mktemp("regression"), root, train=(train, x, y), infer=(lambda x: {"y": x @ root.w}, x)
    )


def test_one_signature_trains_and_another_infers(regression, path):
    regression.convert(path)
    interpreter, read = Interpreter(str(path)), tfkiln.load(path).compile("reference")
    x, truth = normal(16, 3), np.float32([[1], [-2], [3]])
    for signature, failure in (
        (interpreter.get_signature_runner, RuntimeError),
        (read.signatures.__getitem__, tfkiln.Error),
    ):
        train, infer = signature("train"), signature("infer")
        assert not infer(x=x)["y"].any()
        for _ in range(80):
            train(x=x, y=x @ truth)
        with pytest.raises(failure):  # A call that fails changes nothing.
            train(x=x - 100, y=x @ truth)
        assert_close(infer(x=x[:2])["y"], x[:2] @ truth, 1e-3)


def test_state_as_inputs_and_outputs(regression, path):
    regression.convert(path, state="io")
    infer = Interpreter(str(path)).get_signature_runner("infer")
    (first,) = Interpreter(str(path)).get_signature_runner("initial_state")().values()
    assert first.tolist() == [[0], [0], [0]]
    (name,) = infer.get_input_details().keys() - {"x"}
    assert_close(infer(x=normal(2, 3), **{name: normal(3, 1)})["y"], normal(2, 3) @ normal(3, 1))
    assert not {"var_handle", "call_once"} & set(operators(path))


def test_tables_of_strings(tmp_path, path):
    root, words = tf.Module(), ["a", "bc", "déf"]
    root.scores = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(words, [0.5, 1.5, 2.5]), -1.0)
    root.names = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(np.int64([4, 9, 2]), words), "?")

    def serve(word, number):
        return {"score": root.scores[word], "name": root.names[number]}

    specs = tf.TensorSpec([None], tf.string, "word"), tf.TensorSpec([None], tf.int64, "number")
    saved(tmp_path, root, serving_default=(serve, *specs)).convert(path)
    results = Interpreter(str(path)).get_signature_runner()(word=np.array([b"bc", b"x"]), number=np.int64([2, 3]))
    assert results["score"].tolist() == [1.5, -1] and results["name"].tolist() == ["déf".encode(), b"?"]


def test_a_table_of_numbers_may_repeat_a_key(tmp_path, path):
    root, contents = tf.Module(), (np.int64([1, 1, 2]), np.int64([5, 5, 6]))
    root.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(*contents), -1)
    model = saved(tmp_path, root, serving_default=(lambda key: root.table[key], tf.TensorSpec([None], tf.int64, "key")))
    model.convert(path)
    assert Interpreter(str(path)).get_signature_runner()(key=np.int64([2, 1, 3]))["output_0"].tolist() == [6, 5, -1]


@pytest.mark.parametrize(("masked", "forced", "fused"), [(0, 1, 1), (0, 0, 0), (1, 1, 0)])
def test_lstms_fuse_with_their_initial_state_but_not_with_a_mask(tmp_path, path, masked, forced, fused):
    layer = tf_keras.layers.LSTM(8, return_sequences=True, return_state=True)

    def serve(x):
        start = tf.tile(x[:, 0, :1], [1, 8])
        results = layer(x, initial_state=[start, -start], mask=x[..., 0] > -1 if masked else None)
        return dict(zip("yhc", results, strict=True))

    saved(tmp_path, layer, serving_default=(serve, tf.TensorSpec([None, None, 3], name="x"))).convert(
        path, fuse_lstm=bool(forced)
    )
    assert ("unidirectional_sequence_lstm" in operators(path)) == fused
    if not fused:
        CompiledModel.from_file(str(path))
    run = Interpreter(str(path)).get_signature_runner()
    for x in (normal(1, 4, 3), normal(5, 40, 3), normal(5, 40, 3), normal(2, 1, 3)):
        results = run(x=x)
        for name, wanted in serve(x).items():
            assert_close(results[name], wanted.numpy(), 1e-4)


def graph_model(tmp_path, function, shape, rename=None):
    with tf.Graph().as_default() as graph:
        tf.identity(function(tf.compat.v1.placeholder(tf.float32, shape, "x")), "y")
    graph_def = graph.as_graph_def()
    for node in graph_def.node:
        node.op = (rename or {}).get(node.op, node.op)
    (tmp_path / "graph.pb").write_bytes(graph_def.SerializeToString())
    return tfkiln.load(tmp_path / "graph.pb", inputs=["x:0"], outputs=["y:0"])


def test_an_input_of_unknown_rank_gets_the_one_that_it_needs(tmp_path, path):
    graph_model(tmp_path, lambda x: tf.raw_ops.MatMul(a=x, b=x, transpose_a=True), None).convert(path)
    x = normal(4, 3)
    assert_close(Interpreter(str(path)).get_signature_runner()(**{"x:0": x})["y:0"], x.T @ x)
    with pytest.raises(RuntimeError):
        Interpreter(str(path)).get_signature_runner()(**{"x:0": normal(2, 3, 3)})


def test_flex_ops_only_on_request(tmp_path, path):
    model = graph_model(tmp_path, lambda x: tf.strings.as_string(x, precision=2), [3])
    with pytest.raises(tfkiln.Error, match="--allow-select-tf-ops"):
        model.convert(path)
    model.convert(path, allow_select_tf_ops=True)
    assert operators(path) == ["FlexAsString"]
    options = flexbuffers.GetRoot(read_model(path)[0]["subgraphs"][0]["operators"][0]["custom_options"].tobytes())
    node = tf.compat.v1.NodeDef.FromString(options.AsVector[1].AsStringBytes)
    assert (node.op, node.attr["precision"].i, node.attr["T"].type) == ("AsString", 2, tf.float32.as_datatype_enum)


def test_custom_ops_keep_their_attributes_and_names_can_go(tmp_path, path):
    model = graph_model(tmp_path, lambda x: tf.tanh(tf.nn.leaky_relu(x, 0.25, "secret")), [3], {"LeakyRelu": "Mine"})
    model.convert(path, allow_custom_ops=True, strip_debug_info=True)
    assert operators(path) == ["Mine", "tanh"] and b"secret" not in path.read_bytes()
    options = read_model(path)[0]["subgraphs"][0]["operators"][0]["custom_options"]
    assert flexbuffers.Loads(options.tobytes())["alpha"] == 0.25


def test_variables_can_grow(tmp_path, path):
    root, dtypes = tf.Module(), (tf.float32, tf.float16, tf.int32, tf.int8, tf.bool)
    root.seen = [tf.Variable(tf.zeros([0, 3], dtype), shape=[None, 3]) for dtype in dtypes]

    def serve(x):
        grown = [seen.assign(tf.concat([seen, tf.cast(x, seen.dtype)], 0)) for seen in root.seen]
        return {rows.dtype.name: tf.nn.softmax(tf.cast(rows, tf.float32)) for rows in grown}

    saved(tmp_path, root, serving_default=(serve, tf.TensorSpec([None, 3], name="x"))).convert(path)
    run = Interpreter(str(path)).get_signature_runner()
    for x in (normal(2, 3), normal(900, 3), normal(1, 3)):
        results = run(x=x)
        for name, wanted in serve(x).items():
            assert_close(results[name], wanted.numpy())


def test_a_permutation_can_be_computed(tmp_path, path):
    graph_model(tmp_path, lambda x: -tf.transpose(x, tf.where(x[0, 0] > 0, [1, 0], [0, 1])), [2, 3]).convert(path)
    run, x = Interpreter(str(path)).get_signature_runner(), abs(normal(2, 3))
    assert_close(run(**{"x:0": x})["y:0"], -x.T)
    assert_close(run(**{"x:0": -x})["y:0"], x)


KERNEL, BIAS = normal(7, 16) / 2, normal(16)


@tf.function(experimental_implements="LSTMCellSimple", autograph=False)
def marked_cell(x, hidden, memory):
    entering, candidate, forget, output = tf.split(tf.concat([x, hidden], 1) @ KERNEL + BIAS, 4, 1)
    memory = memory * tf.sigmoid(forget + 1) + tf.sigmoid(entering) * tf.tanh(candidate)
    return tf.tanh(memory) * tf.sigmoid(output), memory


def test_lstms_fuse_however_they_are_spelt(tmp_path, path):
    both_ways = tf_keras.layers.Bidirectional(tf_keras.layers.RNN(tf_keras.layers.LSTMCell(4, implementation=1)))

    def serve(x):
        zeros = tf.zeros([tf.shape(x)[1], 4])
        return {"marked": tf.scan(lambda state, x: marked_cell(x, *state), x, (zeros, zeros + 1))[0], "y": both_ways(x)}

    saved(tmp_path, both_ways, serving_default=(serve, tf.TensorSpec([None, None, 3], name="x"))).convert(
        path, fuse_lstm=True
    )
    assert operators(path).count("unidirectional_sequence_lstm") == 3 and "while" not in operators(path)
    run = Interpreter(str(path)).get_signature_runner()
    for x in (normal(2, 5, 3), normal(3, 1, 3)):
        for name, wanted in serve(x).items():
            assert_close(run(x=x)[name], wanted.numpy(), 1e-4)
