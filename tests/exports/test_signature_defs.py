"""What a SavedModel that is written back keeps of the one that it came from."""

import shutil

import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import tfkiln


def proto_in(folder):
    return SavedModel.FromString((folder / "saved_model.pb").read_bytes())


def signature_in(folder):
    return proto_in(folder).meta_graphs[0].signature_def["serving_default"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder, root, two = tmp_path_factory.mktemp("original"), tf.Module(), tf.constant(2.0)
    root.weight = tf.Variable(1.0)
    specs = [tf.TensorSpec([2], name="x"), tf.TensorSpec([], name="scale")]
    root.serve = tf.function(
        lambda x, scale=two: [x * scale + root.weight * n for n in range(11)], input_signature=specs
    )
    tf.saved_model.save(root, str(folder), signatures=root.serve)
    proto = proto_in(folder)
    signature = proto.meta_graphs[0].signature_def["serving_default"]
    signature.method_name = "tensorflow/serving/regress"
    signature.outputs["rows"].composite_tensor.components.append(signature.outputs["output_0"])
    (folder / "saved_model.pb").write_bytes(proto.SerializeToString())
    (folder / "assets.extra").mkdir()
    (folder / "assets.extra" / "tf_serving_warmup_requests").write_bytes(b"requests")
    return folder


def test_an_export_keeps_defaults_the_method_composites_and_extra_assets(original, tmp_path):
    tfkiln.load(original).convert(tmp_path, to="savedmodel")
    old, new = signature_in(original), signature_in(tmp_path)
    assert (new.method_name, new.outputs.keys()) == (old.method_name, old.outputs.keys())
    assert {name: tf.make_ndarray(tensor) for name, tensor in new.defaults.items()} == {"scale": 2}
    assert (tmp_path / "assets.extra" / "tf_serving_warmup_requests").read_bytes() == b"requests"
    results = tfkiln.load(tmp_path).compile("reference")(x=[1.0, 2.0])
    assert list(results) == [*(f"output_{n}" for n in range(11)), "rows_0"]
    assert results["rows_0"].tolist() == [2, 4] and results["output_10"].tolist() == [12, 14]


def test_a_cut_model_is_not_given_what_describes_the_whole(original, tmp_path):
    tfkiln.load(original, outputs=["output_1"]).convert(tmp_path, to="savedmodel")
    assert signature_in(tmp_path).method_name == "tensorflow/serving/predict"
    assert not (tmp_path / "assets.extra").exists()


def test_an_export_over_another_model_leaves_no_part_of_that(original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "served")
    (folder / "notes.txt").write_text("mine")
    tfkiln.load(original).convert(folder, to="savedmodel")
    files = {file.name for file in folder.rglob("*") if file.is_file()}
    assert files == {"saved_model.pb", "notes.txt", "tf_serving_warmup_requests"}


def test_files_in_a_folder_that_is_no_model_are_not_replaced(original, tmp_path):
    shutil.copytree(original / "assets.extra", tmp_path / "assets.extra")
    with pytest.raises(tfkiln.Error, match="tf_serving_warmup_requests"):
        tfkiln.load(original).convert(tmp_path, to="savedmodel")
