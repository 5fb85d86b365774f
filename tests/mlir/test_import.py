"""Loading MLIR: TensorFlow's dialects, and the files that tfkiln writes."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.programs import load_text
from tensorflow.lite.tools import flatbuffer_utils

import tfkiln

STORED = Path(__file__).parent / "version_1"


@pytest.mark.parametrize("stage", ["tf", "core", "tfl"])
def test_a_file_of_version_1_still_runs(stage):
    """It adds the sum of its input's rows to a variable that starts at [1, 2]."""
    run = tfkiln.load(STORED / f"{stage}.mlir").compile("reference")
    assert run(rows=[[1, 1], [2, 3]])["total"].tolist() == [4, 6]
    assert run(rows=np.zeros((0, 2)))["total"].tolist() == [4, 6]


def test_a_later_version_is_refused(tmp_path):
    with pytest.raises(tfkiln.Error, match="version 2 of the format"):
        load_text((STORED / "tf.mlir").read_text().replace("tfkiln.version = 1", "tfkiln.version = 2"), tmp_path)


FRAMES = """
func.func @main(%n: tensor<i32>) -> tensor<i32> attributes {tf.entry_function = {inputs = "n:0", outputs = "power:0"}} {
  %0 = tf_executor.graph {
    %one, %c0 = tf_executor.island wraps "tf.Const"() {value = dense<1> : tensor<i32>} : () -> tensor<i32>
    %first, %c1 = tf_executor.Enter %one frame "loop" : tensor<i32>
    %limit, %c2 = tf_executor.Enter %n frame "loop" constant : tensor<i32>
    %next, %token, %c3 = tf_executor.NextIteration.Source : tensor<i32>
    %x, %which, %c4 = tf_executor.Merge %first, %next : tensor<i32>
    %less, %c5 = tf_executor.island wraps "tf.Less"(%x, %limit) : (tensor<i32>, tensor<i32>) -> tensor<i1>
    %more, %c6 = tf_executor.LoopCond %less : tensor<i1>
    %done, %going, %c7 = tf_executor.Switch %x, %more : tensor<i32>
    %twice, %c8 = tf_executor.island {
      %1 = "tf.Identity"(%going) : (tensor<i32>) -> tensor<i32>
      %2 = "tf.AddV2"(%1, %1) : (tensor<i32>, tensor<i32>) -> tensor<i32>
      tf_executor.yield %2 : tensor<i32>
    }
    tf_executor.NextIteration.Sink[%token] %twice : tensor<i32>
    %result, %c9 = tf_executor.Exit %done : tensor<i32>
    tf_executor.fetch %result : tensor<i32>
  }
  return %0 : tensor<i32>
}"""


def test_an_executor_graph_with_a_frame(tmp_path):
    run = load_text(FRAMES, tmp_path).compile("reference")
    assert [run({"n:0": n})["power:0"] for n in (0, 9)] == [1, 16]


BRANCHES = """
func.func @main(%n: i32) -> i32 {
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %is_negative = arith.cmpi slt, %n, %zero : i32
  cf.cond_br %is_negative, ^early, ^test(%n, %zero : i32, i32)
^early:
  return %n : i32
^test(%left: i32, %sum: i32):
  %less = arith.subi %left, %one : i32
  %is_done = arith.cmpi eq, %left, %zero : i32
  cf.cond_br %is_done, ^done, ^step
^step:
  %more = arith.addi %sum, %left : i32
  cf.br ^test(%less, %more : i32, i32)
^done:
  %result = arith.addi %sum, %less : i32
  return %result : i32
}"""


def test_blocks_with_an_early_return_and_a_loop(tmp_path):
    run = load_text(BRANCHES, tmp_path).compile("reference")
    assert [run(arg0=n)["output_0"] for n in (-3, 0, 4)] == [-3, -1, 9]


@pytest.mark.parametrize(
    "maker",
    [
        '"tf.VarHandleOp"() {container = "", shared_name = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"}',
        '"tf.MlirLocalVarOp"()',
    ],
    ids=["anonymous", "local"],
)
def test_variables_without_names_stay_apart(maker, tmp_path):
    text = f"""!handle = tensor<!tf_type.resource<tensor<f32>>>
    func.func @main(%x: tensor<f32>, %y: tensor<f32>) -> tensor<f32> {{
      %first = {maker} : () -> !handle loc(unknown)
      %second = {maker} : () -> !handle loc(unknown)
      "tf.AssignVariableOp"(%first, %x) : (!handle, tensor<f32>) -> ()
      "tf.AssignVariableOp"(%second, %y) : (!handle, tensor<f32>) -> ()
      %0 = "tf.ReadVariableOp"(%first) : (!handle) -> tensor<f32>
      return %0 : tensor<f32>
    }}"""
    assert load_text(text, tmp_path).compile("reference")(arg0=1.0, arg1=2.0)["output_0"] == 1


def test_what_tensorflow_prints_of_a_saved_model(tmp_path):
    import tensorflow as tf

    model = tf.Module()
    model.total = tf.Variable([1.0, 2.0])

    @tf.function(input_signature=[tf.TensorSpec([None, 2], name="x")])
    def add(x):
        return {"y": model.total.assign_add(tf.foldl(tf.add, x, tf.zeros(2)))}

    model.add = add
    tf.saved_model.save(model, tmp_path / "saved")
    run = load_text(tf.mlir.experimental.convert_saved_model(str(tmp_path / "saved"), "add", True), tmp_path).compile(
        "reference"
    )
    assert [run(arg0=[[1, 1], [2, 2]])["y"].tolist() for _ in range(2)] == [[4, 5], [7, 8]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no public function"),
        (FRAMES.replace("dense<1>", "dense_resource<__elided__>"), "left out of the file"),
        (FRAMES.replace('"tf.AddV2"', '"tf.Neg"'), "has 2 operands, and needs 1"),
        (
            BRANCHES.replace(
                "cf.br ^test(%less, %more : i32, i32)", "cf.cond_br %is_done, ^early, ^test(%less, %more : i32, i32)"
            ),
            "do not nest",
        ),
        ('"tfkiln.asset"() {path = "/etc/hostname"} : () -> ()' + BRANCHES, "is not in the file"),
    ],
    ids=["empty", "elided", "operands", "break", "asset"],
)
def test_what_cannot_run_is_refused(text, message, tmp_path):
    with pytest.raises(tfkiln.Error, match=message):
        load_text(text, tmp_path)


def test_a_new_process_knows_every_composite(tmp_path):
    (tmp_path / "m.mlir").write_text("""func.func @main() -> tensor<2xcomplex<f32>> {
      %0 = "core.constant"() {value = dense<[3.0, 1.0]> : tensor<2xf32>} : () -> tensor<2xf32>
      %1 = "core.rfft"(%0) : (tensor<2xf32>) -> tensor<2xcomplex<f32>>
      return %1 : tensor<2xcomplex<f32>>
    }""")
    code = "import sys, tfkiln; print(tfkiln.load(sys.argv[1]).compile('reference')({})['output_0'].real.tolist())"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "m.mlir"], text=True) == "[4.0, 2.0]\n"


def test_signed_arithmetic_on_a_bit_is_refused(tmp_path):
    text = """func.func @main(%bit: i1) -> i32 {
      %0 = arith.extsi %bit : i1 to i32
      return %0 : i32
    }"""
    with pytest.raises(tfkiln.Error, match="extsi"):
        load_text(text, tmp_path).compile("reference")(arg0=True)


def test_a_second_subgraph_to_call_once_is_refused(tmp_path):
    path = tmp_path / "m.tflite"
    tfkiln.load(STORED / "tfl.mlir").convert(path)
    model = flatbuffer_utils.read_model(str(path))
    operators = model.subgraphs[0].operators
    second = copy.deepcopy(next(op for op in operators if hasattr(op.builtinOptions, "initSubgraphIndex")))
    model.subgraphs.append(copy.deepcopy(model.subgraphs[second.builtinOptions.initSubgraphIndex]))
    second.builtinOptions.initSubgraphIndex = len(model.subgraphs) - 1
    operators.insert(0, second)
    flatbuffer_utils.write_model(model, str(path))
    with pytest.raises(tfkiln.Error, match="several subgraphs to call once"):
        tfkiln.load(path).compile("reference")
