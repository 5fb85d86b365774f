"""Graph files as people have them: cut, packed, renamed, edited on Windows, or damaged."""

import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from tfkiln.errors import Error
from tfkiln.formats.protos import parse_text
from tfkiln.importers import import_model
from tfkiln.ir import OPEN


def node(name, op, *inputs, attrs=""):
    listed = "".join(f'  input: "{input}"\n' for input in inputs)
    types = "".join(f'  attr {{ key: "{key}" value {{ type: DT_FLOAT }} }}\n' for key in ["T" if inputs else "dtype"])
    return f'node {{\n  name: "{name}"\n  op: "{op}"\n{listed}{types}{attrs}}}\n'


def attr(key, value):
    return f'attr {{ key: "{key}" value {{ {value} }} }}'


X = node("größe x", "Placeholder", attrs=attr("shape", "shape { dim { size: -1 } }"))
GRAPH = X + node("hidden", "Neg", "größe x") + node("y", "Tanh", "hidden")


def binary(text):
    return parse_text("GraphDef", text).SerializeToString()


def saved_model(folder, op="Tanh"):
    folder.mkdir(parents=True)
    text = f"meta_graphs {{ graph_def {{ {GRAPH.replace('Tanh', op)} }} }}"
    (folder / "saved_model.pb").write_bytes(parse_text("SavedModel", text).SerializeToString())
    return folder


def kinds(path, **options):
    return [op.kind for op in import_model(path, **options).walk()][:-1]


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("TFKILN_CACHE", str(tmp_path / "cache"))

    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("my modèle.pb", binary(GRAPH)),
        ("saved_model.pb", binary(GRAPH)),
        ("graph.pbtxt", "\ufeff# A comment\r\n" + GRAPH.replace("\n", "\r\n")),
        ("GRAPH.PBTXT", "# A comment\r" + GRAPH.replace("\n", "\r")),
        ("text.pb", GRAPH),
    ],
)
def test_a_graph_under_any_name(write, name, content):
    module = import_model(write(name, content))
    signature = module.signatures["serving_default"]
    assert (signature.inputs, signature.outputs) == (("größe x:0",), ("y:0",))
    assert module.functions[signature.function].arguments[0].type.dims == (OPEN,)


def test_only_what_is_reached_is_looked_at(write):
    path = write("graph.pbtxt", GRAPH + node("broken", "Add", "nowhere") + node("new", "Unheard", "y"))
    assert kinds(path, inputs=["hidden:0"], outputs=["y"]) == ["Tanh"]
    assert kinds(path, outputs=["new:2"]) == ["Neg", "Tanh", "Unheard"]
    with pytest.raises(Error, match=r"no output 'hiden:0'. Did you mean 'hidden'"):
        import_model(path, outputs=["hiden:0"])
    with pytest.raises(Error, match="y is a Tanh with 1 outputs"):
        import_model(path, outputs=["y:1"])


def test_control_edges_order_ops(write):
    path = write("graph.pbtxt", node("y", "Tanh", "größe x", "^first") + X + node("first", "Neg", "größe x"))
    assert kinds(path) == ["Neg", "Tanh"]


@pytest.mark.parametrize(("producer", "dims"), [(21, None), (22, ())])
def test_an_empty_shape_was_once_unknown(write, producer, dims):
    text = node("x", "Placeholder", attrs=attr("shape", "shape {}")) + node("y", "Neg", "x")
    (function,) = import_model(write("graph.pbtxt", f"{text} versions {{ producer: {producer} }}")).functions.values()
    assert function.arguments[0].type.dims == dims


def test_a_long_chain_needs_no_recursion(write):
    chain = [node(f"n{i + 1}", "Neg", f"n{i}") for i in range(3000)]
    assert len(kinds(write("graph.pbtxt", "".join(reversed(chain)) + node("n0", "Placeholder")))) == 3000


def test_the_highest_version_is_taken(tmp_path):
    saved_model(tmp_path / "9", "Sin")
    latest = saved_model(tmp_path / "10", "Cos")
    assert kinds(tmp_path) == kinds(latest) == kinds(latest / "saved_model.pb") == ["Neg", "Cos"]


@pytest.mark.parametrize("format", ["zip", "gztar", "tar"])
def test_archives_and_their_damaged_cache(tmp_path, write, format):
    saved_model(tmp_path / "packed" / "name" / "1")
    archive = shutil.make_archive(tmp_path / "model", format, tmp_path / "packed")
    assert kinds(archive) == ["Neg", "Tanh"]
    next((tmp_path / "cache").rglob("saved_model.pb")).write_bytes(b"damaged")
    assert kinds(archive) == ["Neg", "Tanh"]


def test_an_archive_that_fails_its_checksum(tmp_path, write):
    data = Path(shutil.make_archive(tmp_path / "model", "gztar", saved_model(tmp_path / "packed"))).read_bytes()
    with pytest.raises(Error, match="is damaged"):
        import_model(write("model.tar.gz", data[:-8] + bytes(4) + data[-4:]))


def test_an_archive_cannot_write_outside_its_folder(tmp_path, write):
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.writestr("../../../../escaped", "text")
    with pytest.raises(Error, match="outside its folder"):
        import_model(tmp_path / "model.zip")
    with tarfile.open(tmp_path / "model.tar", "w") as archive:
        link = tarfile.TarInfo("saved_model.pb")
        link.type, link.linkname = tarfile.SYMTYPE, str(write("elsewhere.pb", binary(GRAPH)))
        archive.addfile(link)
    with pytest.raises(Error, match="holds no model"):
        import_model(tmp_path / "model.tar")
    assert not list(tmp_path.rglob("escaped"))


HUGE = attr("value", "tensor { dtype: DT_FLOAT tensor_shape { dim { size: 4000000000000 } } }")
UNSAVED = (
    node("w", "VariableV2", attrs=attr("shape", "shape {}"))
    + node("random", "RandomSomething")
    + node("w/Assign", "Assign", "w", "random")
    + node("y", "Neg", "w")
)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pb", b"", "is empty"),
        ("a.pb", binary(GRAPH)[:-5], "cut short"),
        ("a.pb", "<!DOCTYPE html>", "not a TensorFlow model"),
        ("a.pb", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        ("a.pbtxt", GRAPH[:-20], "cut short, at line"),
        ("a.pbtxt", GRAPH.encode("utf-16"), "save it again as UTF-8"),
        ("a.pbtxt", "node { " + 'attr { key: "f" value { func { ' * 2000, "damaged"),
        ("a.pbtxt", node("a", "Neg", "b") + node("b", "Neg", "a") + node("y", "Neg", "a"), "depends on itself"),
        ("a.pbtxt", GRAPH + X, "name of its own"),
        ("a.pbtxt", node("y", "Neg", "gone"), "no node 'gone'"),
        ("a.pbtxt", X + node("y", "Add", "größe x"), "1 inputs where Add takes 2"),
        ("a.pbtxt", GRAPH + node("z", "Neg", "y:1"), "has no output 1"),
        ("a.pbtxt", X + node("y", "Unpack", "größe x"), "lacks its attribute 'num'"),
        ("a.pbtxt", X + node("y", "Unpack", "größe x", attrs=attr("num", "f: 1")), "wrong kind of value"),
        ("a.pbtxt", X + node("y", "Unpack", "größe x", attrs=attr("num", "i: 9999999999")), "the limit is"),
        ("a.pbtxt", node("c", "Const", attrs=HUGE) + node("y", "Neg", "c"), "c: a tensor claims"),
        ("a.pbtxt", UNSAVED, "'w' has no saved value"),
        ("a.tar.gz", b"\x1f\x8b\x08 and no more", "does not unpack"),
        ("a.zip", b"PK\3\4", "does not unpack"),
        ("a.keras", b"PK", "does not unpack"),
        ("a.h5", b"\x89HDF", "cut short"),
        ("a.onnx", b"\x08\x08\x12\x07pytorch", "is an ONNX model"),
        ("a.pb", b"\x08\x07\x3a\x10", "is an ONNX model"),
        ("model.json", '{"format": "layers-model", "modelTopology": {}}', "is a TensorFlow.js model"),
        ("a.pt", b"PK\3\4" + bytes(26) + b"archive/data.pkl", "is a PyTorch file"),
        ("a.pth", b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "is a PyTorch file"),
        ("a.pkl", b"\x80\x04\x95\x10", "is a Python pickle"),
        ("a.safetensors", b"\x40" + bytes(7) + b'{"w": {"dtype": "F32"}}', "holds weights only"),
        ("a.json", '{"class_name": "Sequential"}', "no .h5 file is beside it"),
        ("a.json", '{"labels": []}', "does not describe a Keras model"),
        ("a.ckpt.index", b"x", "holds weights and no graph"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_bad_files_get_one_short_message(write, name, content, message):
    with pytest.raises(Error, match=message) as caught:
        import_model(write(name, content))
    assert len(str(caught.value)) < 500


def test_a_missing_file_gets_a_suggestion(write):
    with pytest.raises(Error, match=r"Did you mean 'model\.pb'"):
        import_model(write("model.pb", binary(GRAPH)).with_name("modle.pb"))
