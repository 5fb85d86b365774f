"""The containers that Keras saves in: as old versions wrote them, as people move them, and damaged or hostile."""

import io
import json
import shutil
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest
from support.harness import assert_close, normal

import tfkiln
from tfkiln.importers.keras import files, graph, steps

X = normal(2, 3, 4)
KERNEL, BIAS = normal(4, 2), normal(2)
DENSE = {"name": "dense", "units": 2, "activation": "linear", "use_bias": True}


def sequential(*layers, shape=(None, 3, 4)):
    """As Keras 2.0 wrote one: a bare list, whose first layer has the input's shape."""
    entries = [{"class_name": kind, "config": dict(config)} for kind, config in layers]
    entries[0]["config"]["batch_input_shape"] = shape
    return {"class_name": "Sequential", "config": entries}


def write_h5(path, architecture, weights, version="2.0.2", backend="tensorflow", **storage):
    """`weights` gives each layer's arrays by their names. Without an architecture, the file holds weights only."""
    with h5py.File(path, "w") as file:
        file.attrs.update(keras_version=np.bytes_(version), backend=np.bytes_(backend))
        if architecture:
            file.attrs["model_config"] = json.dumps(architecture).encode()
        root = file.create_group("model_weights") if architecture else file
        root.attrs["layer_names"] = np.array(list(weights), "S")
        for layer, arrays in weights.items():
            group = root.create_group(layer)
            group.attrs["weight_names"] = np.array([f"{layer}/{name}:0" for name in arrays], "S")
            for name, array in arrays.items():
                group.create_dataset(f"{layer}/{name}:0", data=array, **storage)
    return path


@pytest.fixture
def dense_h5(tmp_path):
    return write_h5(tmp_path / "model.h5", sequential(("Dense", DENSE)), {"dense": {"kernel": KERNEL, "bias": BIAS}})


def answer(path, x=X, **options):
    model = tfkiln.load(path, **options)
    (name,) = model._module.signatures["serving_default"].inputs
    (y,) = model.compile("reference")({name: x}).values()
    return y


def test_neither_keras_nor_tensorflow_nor_a_module_beside_the_model_is_imported(dense_h5):
    (dense_h5.parent / "h5py.py").write_text("raise SystemExit(9)")
    script = (
        "import sys, tfkiln; y = tfkiln.load('model.h5').compile('reference')(dense_input=[[[1.0] * 4] * 3]);"
        "print(y['dense'].shape, {'keras', 'tensorflow', 'h5py'} & set(sys.modules))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=dense_h5.parent, capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == "(1, 3, 2) set()"


@pytest.mark.parametrize(("version", "slope"), [("2.0.2", 0.2), ("2.15.0", 0.2), ("3.4.1", 1 / 6)])
def test_hard_sigmoid_is_that_of_the_keras_that_saved_it(keras, version, slope, tmp_path):
    layer = ("Activation", {"name": "a", "trainable": True, "activation": "hard_sigmoid"})
    assert_close(answer(write_h5(tmp_path / "a.h5", sequential(layer), {}, version)), np.clip(slope * X + 0.5, 0, 1))


@pytest.mark.parametrize(("version", "expected"), [("2.15.0", 1.0), ("3.12.0", 1.0), ("3.16.0", 0.5)])
def test_time_distributed_passes_a_mask_on_as_its_version_did(keras, version, expected, tmp_path):
    relu = {"class_name": "ReLU", "config": {"trainable": True, "max_value": None}}
    layers = [("Masking", {"mask_value": 0}), ("TimeDistributed", {"layer": relu}), ("GlobalAveragePooling1D", {})]
    architecture = sequential(*((kind, own | {"trainable": True}) for kind, own in layers), shape=[None, 2, 1])
    assert answer(write_h5(tmp_path / "a.h5", architecture, {}, version), [[[1.0], [0.0]]]) == expected


LOOP = {"name": "rnn", "units": 2, "return_sequences": False, "go_backwards": False, "stateful": False}


@pytest.mark.parametrize("keras", ["tf_keras"], indirect=True)
@pytest.mark.parametrize(("kind", "gates"), [("GRU", 3), ("CuDNNGRU", 3), ("CuDNNLSTM", 4)])
def test_recurrent_layers_of_early_versions(keras, kind, gates, tmp_path):
    """Their GRU records no `reset_after`. Keras 2 converts cuDNN's weights as it loads them into a plain layer."""
    is_plain = kind == "GRU"
    own = {"activation": "tanh", "recurrent_activation": "hard_sigmoid", "use_bias": True} if is_plain else {}
    arrays = {"kernel": normal(4, 2 * gates), "recurrent_kernel": normal(2, 2 * gates)}
    arrays["bias"] = normal(2 * gates * (1 if is_plain else 2))
    path = write_h5(tmp_path / "a.h5", sequential((kind, LOOP | own)), {"rnn": arrays})
    plain = keras.layers.LSTM(2) if gates == 4 else keras.layers.GRU(2, reset_after=not is_plain, **own)
    model = keras.Sequential([keras.Input([3, 4]), plain])
    model.load_weights(str(path))
    assert_close(answer(path), model(X))


def test_kernels_from_theano_are_mirrored(keras, tmp_path):
    options = {"name": "c", "filters": 1, "kernel_size": [2], "strides": [1], "padding": "valid", "use_bias": False}
    architecture, kernel = sequential(("Conv1D", options | {"activation": "linear"})), normal(2, 4, 1)
    path = write_h5(tmp_path / "a.h5", architecture, {"c": {"kernel": kernel}}, backend="theano")
    assert_close(answer(path), X[:, :-1] @ kernel[1] + X[:, 1:] @ kernel[0])


def test_a_function_saved_as_its_op(keras, tmp_path):
    def scaled_by(op):
        node = {"name": "mul", "op": op, "input": ["x", "y"], "attr": {"T": {"type": "DT_FLOAT"}}}
        layer = ("TensorFlowOpLayer", {"name": "m", "node_def": node, "constants": {"0": 3.0}})
        return write_h5(tmp_path / "a.h5", sequential(layer), {}, "2.3.0-tf")

    assert_close(answer(scaled_by("Mul")), 3 * X)
    with pytest.raises(tfkiln.Error, match="ReadFile is not supported"):
        tfkiln.load(scaled_by("ReadFile"))


def test_weights_that_were_compressed_narrowed_or_renamed(keras, tmp_path):
    arrays = {"kernel": KERNEL.astype(">f2"), "bias": BIAS.astype("f8")}
    path = write_h5(tmp_path / "model.keras", sequential(("Dense", DENSE)), {"dense_7": arrays}, compression="gzip")
    assert_close(answer(path), X @ KERNEL.astype("f2").astype("f4") + BIAS)


def test_an_architecture_finds_its_weights(keras, tmp_path):
    architecture = tmp_path / "net.json"
    architecture.write_text(json.dumps(sequential(("Dense", DENSE)) | {"keras_version": "2.0.2"}), "utf-8-sig")
    best = write_h5(tmp_path / "best.h5", None, {"dense": {"kernel": KERNEL, "bias": BIAS}})
    assert_close(answer(tmp_path), X @ KERNEL + BIAS)
    with pytest.raises(tfkiln.Error, match=r"weights only.*net\.json"):
        tfkiln.load(best)
    write_h5(tmp_path / "last.h5", None, {"dense": {"kernel": -KERNEL, "bias": BIAS}})
    with pytest.raises(tfkiln.Error, match=r"best\.h5, last\.h5"):
        tfkiln.load(architecture)
    assert_close(answer(architecture, weights=best), X @ KERNEL + BIAS)
    before = tfkiln.load(architecture, weights=best)
    shutil.copy(tmp_path / "last.h5", best)
    assert_close(before.compile("reference")(dense_input=X)["dense"], X @ KERNEL + BIAS)
    assert_close(answer(architecture, weights=best), BIAS - X @ KERNEL)


def replace_kernel(path, make):
    with h5py.File(path, "a") as file:
        del file["model_weights/dense/dense/kernel:0"]
        make(file["model_weights/dense/dense"], "kernel:0", str(path.with_name("secret")))


def external_link(group, name, other):
    group[name] = h5py.ExternalLink(other, "/kernel")


def external_storage(group, name, other):
    group.create_dataset(name, (4, 2), "f4", external=[(other, 0, 32)])


def virtual_storage(group, name, other):
    layout = h5py.VirtualLayout((4, 2), "f4")
    layout[:] = h5py.VirtualSource(other, "kernel", (4, 2))
    group.create_virtual_dataset(name, layout)


def unwritten_terabytes(group, name, other):
    group.create_dataset(name, (1 << 20, 1 << 20), "f4", chunks=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (external_link, "holds a link"),
        (external_storage, "in another file"),
        (virtual_storage, "in another file"),
        (unwritten_terabytes, "far more data"),
    ],
)
def test_hostile_hdf5(keras, dense_h5, make, message):
    dense_h5.with_name("secret").write_bytes(bytes(32))
    replace_kernel(dense_h5, make)
    with pytest.raises(tfkiln.Error, match=message):
        tfkiln.load(dense_h5)


def test_hdf5_that_is_cut_short(dense_h5):
    dense_h5.write_bytes(dense_h5.read_bytes()[:-100])
    with pytest.raises(tfkiln.Error, match="damaged or cut short"):
        tfkiln.load(dense_h5)


def test_hdf5_on_which_the_library_loops_for_ever(tmp_path):
    """The free space in its global heap claims a size of 0."""
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.attrs["model_config"] = "12345678"
    data = bytearray(path.read_bytes())
    at = data.index(b"12345678") + 8
    data[at : at + 16] = bytes(16)
    path.write_bytes(data)
    with pytest.raises(tfkiln.Error, match="damaged"):
        tfkiln.load(path)


def write_archive(path, **members):
    weights = io.BytesIO()
    with h5py.File(weights, "w") as file:
        file["layers\\dense/vars/0"], file["layers\\dense/vars/1"] = KERNEL, BIAS  # As Keras 2.13 has it on Windows.
    contents = {"config.json": json.dumps(sequential(("Dense", DENSE))), "model.weights.h5": weights.getvalue()}
    contents |= {"metadata.json": '{"keras_version": "2.13.1"}'} | {f"{k}.json": v for k, v in members.items()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED if members else zipfile.ZIP_STORED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return path


def test_a_changed_weight_fails_the_archive_s_checksum(keras, tmp_path):
    path = write_archive(tmp_path / "model.keras")
    assert_close(answer(path), X @ KERNEL + BIAS)
    path.write_bytes(path.read_bytes().replace(KERNEL.tobytes(), (-KERNEL).tobytes()))
    with pytest.raises(tfkiln.Error, match="damaged"):
        tfkiln.load(path)


def functional(*layers, output):
    source = {"class_name": "InputLayer", "name": "x", "config": {"batch_input_shape": [None, 4]}, "inbound_nodes": []}
    config = {"layers": [source, *layers], "input_layers": [["x", 0, 0]], "output_layers": [output]}
    return {"class_name": "Model", "config": config}


def called(entry, name, *sources):
    return entry | {"name": name, "inbound_nodes": [[source] for source in sources]}


RELU = {"class_name": "Activation", "config": {"activation": "relu"}}


def doubling(depth):
    """Each model calls the one inside it twice."""
    inner = doubling(depth - 1) if depth else RELU
    return functional(called(inner, "f", ["x", 0, 0], ["f", 0, 0]), output=["f", 1, 0])


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"config": "[" * 100_000}, "does not parse"),
        ({"config": json.dumps(sequential(("Dense", DENSE)))[:-9]}, "does not parse"),
        ({"config": json.dumps({"class_name": "Sequential", "config": [3]})}, "do not fit together"),
        ({"config": json.dumps(functional(called(RELU, "a", ["a", 0, 0]), output=["a", 0, 0]))}, "do not fit"),
        ({"config": json.dumps(doubling(40))}, "more than 500 times"),
        ({"config": json.dumps(sequential(("Dense", DENSE), shape=[None, -4]))}, "cannot have the shape"),
        ({"config": json.dumps(sequential(("Dense", DENSE | {"units": 1 << 40})))}, "should have"),
        ({"config": json.dumps({"class_name": "Mine", "module": "os", "config": {}})}, "subclassed model, Mine"),
        ({"config": " " * 200_000}, "the limit"),
        ({"metadata": '{"keras_version": "1.2.2"}'}, "saved by Keras 1.2"),
        ({"padding": bytes(70 << 20)}, "far more than weights do"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_archives_get_one_short_message(keras, members, message, monkeypatch, tmp_path):
    monkeypatch.setattr(steps, "MOST_STEPS", 500)
    monkeypatch.setattr(files, "LARGEST_TEXT_BYTES", 150_000)
    with pytest.raises(tfkiln.Error, match=message) as caught:
        tfkiln.load(write_archive(tmp_path / "model.keras", **members))
    assert len(str(caught.value)) < 500


def test_a_loop_is_not_unrolled_past_the_limit(keras, monkeypatch, tmp_path):
    monkeypatch.setattr(graph, "MOST_OPS", 100)
    layer = ("SimpleRNN", LOOP | {"unroll": True, "activation": "tanh", "use_bias": False})
    arrays = {"kernel": KERNEL, "recurrent_kernel": normal(2, 2)}
    with pytest.raises(tfkiln.Error, match="more than 100 operations"):
        tfkiln.load(write_h5(tmp_path / "a.h5", sequential(layer, shape=[None, 9000, 4]), {"rnn": arrays}))
