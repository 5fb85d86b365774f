"""The printer and the parser, against each other and against MLIR's own parser."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.paths import CORPORA

from tfkiln import core
from tfkiln.ir import (
    OPEN,
    Block,
    Function,
    Location,
    Module,
    Op,
    PartialShape,
    Region,
    Signature,
    SymbolRef,
    TensorType,
    Variable,
)
from tfkiln.ir.attributes import attribute_key
from tfkiln.ir.dims import broadcast_dim, max_dim, symbol
from tfkiln.ir.dtypes import BF16, F32, I32, QUANTIZED, RESOURCE
from tfkiln.ir.text import ParseError, parse_module, print_module

BATCH, TIME = symbol("batch"), symbol("time")


def holding(attribute):
    body = Block()
    body.insert(Op("test.op", attrs={"it": attribute}))
    body.insert(Op("func.return"))
    return Module({"f": Function("f", Region(body))})


def read_back(attribute):
    return parse_module(print_module(holding(attribute))).functions["f"].body.first.attrs["it"]


def attribute(text):
    return (
        parse_module(f'func.func @f() {{ "test.op"() {{it = {text}}} : () -> () return }}')
        .functions["f"]
        .body.first.attrs["it"]
    )


def assert_mlir_reads(text):
    ir = pytest.importorskip("jaxlib.mlir.ir")
    from jax.interpreters import mlir

    with mlir.make_ir_context() as context:
        context.allow_unregistered_dialects = True
        assert ir.Module.parse(text).operation.verify()


ATTRIBUTES = [
    True, 0, -(2**63), 0.1, float(np.float32(0.1)), -0.0, 1e300, 1e-320, float("inf"), None, b"\x00\xff", "",
    'a "quoted" \\ line\n', "größe \udcff", F32, QUANTIZED[0], (), (1, (2.5, "x"), BATCH + 1),
    {"a b": 1, "c": (True,)},
    TensorType(F32), TensorType(I32, (OPEN, BATCH, 3)), PartialShape(None), PartialShape(()), PartialShape((OPEN, 0)),
    PartialShape((BATCH, 2)), SymbolRef("a name/with:signs"),
    -BATCH * TIME + 2 * max_dim(TIME - 3, 0) - (BATCH + 1) // 2,
    broadcast_dim(BATCH, TIME), np.zeros((0, 3), np.float32), np.array([np.nan, -np.inf, -0.0, 1 / 3], np.float32),
    np.array([0.0, -0.0]), np.arange(240, dtype=np.int16).reshape(2, -1).T, np.arange(200) % 3 == 0,
    np.array([[b"", b"\xff\x00"]], object), np.array([1 + 2j, -1j], np.complex64), np.array([2**64 - 1, 0], np.uint64),
    np.array([1.5, np.inf], BF16.numpy), np.array([0.1, 65504], np.float16), np.array(7, np.int8),
]  # fmt: skip


@pytest.mark.parametrize("value", ATTRIBUTES, ids=lambda value: ascii(value)[:30])
def test_an_attribute_comes_back_as_it_was(value):
    back = read_back(value)
    assert type(back) is type(value)
    if isinstance(value, np.ndarray) and value.dtype != object:
        assert (back.dtype, back.shape, back.tobytes()) == (value.dtype, value.shape, value.tobytes())
    else:
        assert attribute_key(back) == attribute_key(value)


def test_mlir_reads_every_attribute():
    assert_mlir_reads(print_module(holding(tuple(ATTRIBUTES))))


@given(st.integers(0, 2**32 - 1))
@settings(max_examples=200, deadline=None)
def test_every_float32_keeps_its_bits(bits):
    value = np.array([bits, 0], np.uint32).view(np.float32)
    assert read_back(value).tobytes() == value.tobytes()


def test_a_splat_takes_no_room():
    text = print_module(holding(np.broadcast_to(np.float32(2), (10**6, 10**5))))
    assert "dense<2.000000e+00> : tensor<1000000x100000xf32>" in text
    assert parse_module(text).functions["f"].body.first.attrs["it"].strides == (0, 0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("dense<0xFF800000> : tensor<f32>", -np.inf),
        ("dense<255> : tensor<i8>", -1),
        ('dense<"0x0000803F"> : tensor<2xf32>', [1, 1]),
        ('dense<"0x05"> : tensor<3xi1>', [True, False, True]),
        ("sparse<[[0, 1]], [5]> : tensor<2x2xi32>", [[0, 5], [0, 0]]),
        ("array<i64: 1, -2>", [1, -2]),
        ("3 : i32", 3),
    ],
)
def test_mlir_spellings_that_we_do_not_write(text, expected):
    np.testing.assert_array_equal(attribute(text), expected)


def test_aliases_resources_and_locations():
    module = parse_module("""
        !vector = tensor<2xi32>
        #name = "seven"
        func.func @f() -> !vector {
          %0 = "tf.Const"() <{value = dense_resource<blob> : !vector}> {tag = #name} : () -> !vector loc(#loc2)
          return %0 : !vector
        }
        #loc = loc("Const:")
        #loc1 = loc("dense/kernel"("model.py":3:4))
        #loc2 = loc(fused[#loc, #loc1])
        {-# dialect_resources: { builtin: { blob: "0x040000000700000008000000" } } #-}""")
    constant = module.functions["f"].body.first
    assert constant.attrs["value"].tolist() == [7, 8]
    assert (constant.attrs["tag"], constant.location) == ("seven", Location("dense/kernel", "Const"))


def test_a_model_in_core_comes_back_whole():
    function = Function("main", Region(Block([TensorType(F32, (BATCH, 2)), TensorType(F32, (2,))])))
    b = core.Builder(function)
    b.location = Location("layer/ü", "While")
    x, bias = map(b.wrap, function.arguments)
    (grown,) = core.for_loop(b, 3, lambda _, rows: [core.concat([rows, x + bias], 0)], [x])
    b.insert("func.return", [grown, bias])
    signature = Signature("main", ("x",), ("y",), ("v",), ("v",), {"x": np.ones((1, 2), np.float32)})
    variable = Variable("v", TensorType(F32, (2,)), lambda: np.array([1, 2], np.float32), "key")
    module = Module({"main": function}, {"serve": signature}, {"v": variable}, assets=[Path("words.txt")])

    text = print_module(module, locations=True)
    back = parse_module(text)
    assert print_module(back, locations=True) == text
    assert [(op.binds, op.location) for op in back.walk()] == [(op.binds, op.location) for op in module.walk()]
    assert any(op.binds for op in back.walk())
    assert back.functions["main"].symbols_made == function.symbols_made
    assert back.variables["v"].load().tolist() == [1, 2]
    assert (back.signatures["serve"].writes, back.assets) == (("v",), module.assets)
    assert_mlir_reads(text)


def test_what_a_handle_holds_is_kept():
    text = "tensor<*x!tf_type.resource<tensor<?x2xf32>>>"
    assert attribute(text).dtype == RESOURCE
    assert text in print_module(holding(attribute(text)))


def test_large_constants_can_be_left_out():
    assert "dense_resource<__elided__> : tensor<5xi64>" in print_module(holding(np.arange(5)), elide_above=4)


SHORT_FORMS = """module {
  func.func @f(%arg0: tensor<f32>, %arg1: tensor<i1>) -> tensor<f32> {
    %0 = tf_executor.graph {
      %output, %token, %control = tf_executor.NextIteration.Source : tensor<f32>
      %output_0, %control_1 = tf_executor.Enter %arg0 frame "loop" parallel_iterations 4 constant : tensor<f32>
      %output_2, %value_index, %control_3 = tf_executor.Merge %output_0, %output : tensor<f32>
      %falseOutput, %trueOutput, %control_4 = tf_executor.Switch %output_2, %arg1, %control_3 : tensor<f32>
      %outputs, %control_5 = tf_executor.island(%control_4) wraps "test.op"(%trueOutput) : (tensor<f32>) -> tensor<f32>
      tf_executor.NextIteration.Sink[%token] %outputs : tensor<f32>
      %output_6, %control_7 = tf_executor.Exit %falseOutput : tensor<f32>
      tf_executor.fetch %output_6 : tensor<f32>
    }
    %1:2 = tf_device.replicate([%0, %arg0] as %arg2: tensor<f32>, %arg1 as %arg3: tensor<i1>) {n = 2 : i32} {
      %3 = tfl.add %arg2, %arg2 {fused_activation_function = "NONE"} : tensor<f32>
      tf_device.return %3 : tensor<f32>
    }
    %true = arith.constant true
    %c-1_i32 = arith.constant -1 : i32
    cf.cond_br %true, ^bb1(%1#1 : tensor<f32>), ^bb1(%1#0 : tensor<f32>)
  ^bb1(%2: tensor<f32>):
    return %2 : tensor<f32>
  }
}
"""


def test_short_forms_print_as_they_were_read():
    assert print_module(parse_module(SHORT_FORMS)) == SHORT_FORMS


def test_an_error_shows_where():
    with pytest.raises(ParseError) as error:
        parse_module("func.func @f() {\n  return %x : tensor<f32>\n}", "m.mlir")
    assert str(error.value) == "m.mlir:2:10: the value %x is not defined\n  return %x : tensor<f32>\n         ^"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('%0 = "a.b"() : () -> tensor<2xfloat>', "float is not a type"),
        ('%0 = "a.b"(%x) : (tensor<i32>) -> i1', "but is used as a tensor<i32>"),
        ('%x = "a.b"() : () -> i1', "defined twice"),
        ('%0:2 = "a.b"() : () -> i1', "has 1 results, but 2 are named"),
        ('"a.b"() {v = dense<[1, 2]> : tensor<3xi8>} : () -> ()', "its elements have the shape"),
        ('"a.b"() {v = dense<300> : tensor<i8>} : () -> ()', "300 is not of type i8"),
        ('"a.b"() {v = "open} : () -> ()', "a string that ends"),
        ('"a.b"() {v = ' + "[" * 5000, "nested too deeply"),
        ("cf.br ^nowhere", "is not defined"),
        ("scf.execute_region {}", "short form of scf.execute_region is unknown"),
        ("return %x : tensor<f32>\n^bb1:", "is declared to return"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_text_is_refused(body, cause):
    with pytest.raises(ParseError, match=cause):
        parse_module(f"func.func @f(%x: tensor<f32>) {{\n{body}\nreturn\n}}")


def test_text_that_is_cut_short_is_refused():
    for length in range(1, len(SHORT_FORMS) - 2, 7):
        with pytest.raises(ParseError):
            parse_module(SHORT_FORMS[:length])


@pytest.mark.skipif(not (CORPORA / "mlir").is_dir(), reason="needs TensorFlow's test files")
@pytest.mark.parametrize("name", ["tf_executor_ops", "tf_device_ops", "canonicalize"])
def test_tensorflows_own_files_reach_a_fixed_point(name):
    for part in (CORPORA / "mlir" / "tf" / f"{name}.mlir").read_text().split("// -----"):
        printed = print_module(parse_module(part))
        assert print_module(parse_module(printed)) == printed
