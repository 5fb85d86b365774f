"""Inputs as people hold them."""

import numpy as np
import pytest
import soundfile
from PIL import Image

from tfkiln import Error
from tfkiln.cli.feeds import read_feed
from tfkiln.ir import TensorType
from tfkiln.ir.dims import symbol
from tfkiln.ir.dtypes import F32, I64, STRING

N, M = symbol("n"), symbol("m")
MATRIX = {"x": TensorType(F32, (N, 2))}
COLUMNS = {"age": TensorType(I64, (N, 1)), "town": TensorType(STRING, (N,))}
TEXT = {"text": TensorType(STRING, (N,))}
PIXELS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 10


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(word, inputs):
    return {name: np.asarray(value).tolist() for name, value in read_feed([word], inputs).items()}


def read_written(name, content, inputs):
    with open(name, "wb") as file:  # noqa: PTH123
        file.write(content if isinstance(content, bytes) else content.encode())
    return read(name, inputs)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.csv", "1,2.5\n3,-4e0\n"),
        ("x.CSV", "\ufeffwidth,height\r\n1,2.5\r\n\r\n3,-4\r\n,\r\n"),
        ("x.csv", 'width;height\n"1"; 2.5\n3;-4'),
        ("x.csv", "x,,y,\n1,,2.5,\n3,,-4,\n"),
        ("x.tsv", "1\t2.5\n3\t-4\n"),
        ("x.json", "\ufeff[[1, 2.5], [3, -4]]"),
        ("x.json", '{"x": [[1, 2.5], [3, -4]]}'.encode("utf-16")),
        ("x.json", '[{"x": [1, 2.5]}, {"x": [3, -4]}]'),
    ],
)
def test_a_matrix(name, content):
    assert read_written(name, content, MATRIX) == {"x": [[1, 2.5], [3, -4]]}


def test_a_bare_array_and_inline_values():
    np.save("x.npy", [[1, 2]])
    assert read("x.npy", MATRIX) == read("x=x.npy", MATRIX) == read("x=[[1, 2]]", MATRIX) == {"x": [[1, 2]]}
    assert read("text=a = b, or so", TEXT) == {"text": [b"a = b, or so"]}
    assert read(f"text={'long ' * 999}", TEXT) == {"text": [b"long " * 999]}


def test_columns_go_to_the_inputs_that_head_them():
    table = f',town,age\n0,"Köln, Süd",{2**60 + 1}\n1,007,4\n'
    assert read_written("x.csv", table, COLUMNS) == {"age": [[2**60 + 1], [4]], "town": ["Köln, Süd", "007"]}


def test_each_line_of_a_text_is_an_example():
    assert read_written("x.txt", "\ufeffone, two\r\nthree\r\n", TEXT) == {"text": ["one, two", "three"]}


@pytest.mark.parametrize(
    ("name", "content", "inputs", "message"),
    [
        ("x.csv", "a;b\n1,5;2\n", MATRIX, "line 2 of x.csv has '1,5' in column 1"),
        ("x.csv", "Report\na,b\n1,2\n", MATRIX, "line 1 of x.csv has 1 cells, but line 2 has 2"),
        ("x.csv", "1,x\n3,4\n", MATRIX, "line 1 of x.csv has 'x'"),
        ("x.csv", "1,2".encode("utf-16"), MATRIX, "not UTF-8"),
        ("x.csv", "review\ngood\n", TEXT, "whether line 1 of x.csv is a header"),
        ("x.csv", "1,2\n", COLUMNS, "cannot tell which input x.csv is for"),
        ("x.json", "[1,\n", MATRIX, "not JSON.*line 2"),
        ("x.png", "text", MATRIX, "not an image"),
        ("x.wav", "text", MATRIX, "not a WAV file"),
        ("x.dat", "text", MATRIX, "suffix of its format"),
    ],
)
def test_an_ambiguous_or_damaged_file_is_refused_with_its_cause(name, content, inputs, message):
    with pytest.raises(Error, match=message):
        read_written(name, content, inputs)


def test_a_missing_file_is_not_taken_for_text():
    with pytest.raises(Error, match=r"cannot read reviews\.txt"):
        read("text=reviews.txt", TEXT)


def test_an_image_is_laid_out_as_its_input_is():
    def image_as(*dims):
        return read("x.png", {"x": TensorType(F32, dims)})["x"]

    Image.fromarray(PIXELS).convert("RGBA").save("x.png")
    assert image_as(N, 2, 3, 3) == [image_as(2, 3, 3)] == [PIXELS.tolist()]
    assert image_as(1, 3, 2, 3) == [PIXELS.transpose(2, 0, 1).tolist()]
    assert image_as(N, 2, 3) == [np.asarray(Image.fromarray(PIXELS).convert("L")).tolist()]
    with pytest.raises(Error, match="2 high and 3 wide"):
        image_as(N, 224, 224, 3)


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save("x.png", exif=exif)
    assert read("x.png", {"x": TensorType(F32, (N, 2, 3, 3))}) == {"x": [PIXELS.tolist()]}


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_a_sound_is_read_as_floats_or_left_for_the_model_to_decode(tmp_path, subtype):
    soundfile.write("x.wav", [0, 0.5, -1], 16000, subtype)
    assert read("x.wav", {"x": TensorType(F32, (N, M))}) == {"x": [[0, 0.5, -1]]}
    assert read("x.wav", {"x": TensorType(F32, (N, 3, 1))}) == {"x": [[[0], [0.5], [-1]]]}
    assert read("x.wav", TEXT) == {"text": [(tmp_path / "x.wav").read_bytes()]}


def test_stereo_is_not_taken_for_a_batch():
    soundfile.write("x.wav", np.zeros((5, 2)), 16000)
    with pytest.raises(Error, match="5 frames of 2 channels"):
        read("x.wav", {"x": TensorType(F32, (N, M))})
