"""The driver of `opt`, and the passes on more than their examples. Programs are run before and after."""

import subprocess
import sys

import numpy as np
import pytest
from call_module import call_module
from support.paths import ROOT
from support.programs import assert_same_results, load_text, made_up_inputs, run_in_litert, run_text

import tfkiln
from tfkiln.ir.text import parse_module, print_module
from tfkiln.tf.emitter import Emitter


def example(name):
    return (ROOT / "docs" / "examples" / "passes" / f"{name}.mlir").read_text()


def kinds(text):
    return [op.kind for op in parse_module(text).walk()]


def keeps_results(text, flags, folder):
    after = tfkiln.opt(text, flags)
    for seed in range(4):
        assert_same_results(run_text(after, folder, seed), run_text(text, folder, seed))
    return after


# The driver

GOOD, BAD = example("cse"), "func.func @f() {\n  // expected-error@+1 {{is not defined}}\n  return %x : i1\n}\n"


def test_a_pipeline_is_its_flags():
    text = example("tf-replicate-to-island")
    pipeline = "-pass-pipeline=builtin.module(func.func(tf-replicate-to-island{legacy-graph-export=false}), cse)"
    assert tfkiln.opt(text, [pipeline]) == tfkiln.opt(text, ["--tf-replicate-to-island=legacy-graph-export=0", "-cse"])


def test_parts_are_separate_and_keep_their_line_numbers():
    assert tfkiln.opt(f"{GOOD}// -----\n{GOOD}", ["-split-input-file"]).count("@main") == 2
    with pytest.raises(tfkiln.Error, match=f":{GOOD.count(chr(10)) + 4}:10:"):
        tfkiln.opt(f"{GOOD}// -----\n{BAD}", ["-split-input-file"])


def test_diagnostics_are_verified():
    assert "@main" in tfkiln.opt(f"{BAD}// -----\n{GOOD}", ["-split-input-file", "-verify-diagnostics"])
    for text, complaint in [
        (BAD.replace("@+1", "@+2"), "unexpected error"),
        (GOOD + "// expected-error {{gone}}", '"gone" was not produced'),
    ]:
        with pytest.raises(tfkiln.Error, match=complaint):
            tfkiln.opt(text, ["-verify-diagnostics"])


def test_dumps_and_times_go_to_standard_error(capsys):
    tfkiln.opt(GOOD, ["-cse", "-mlir-print-ir-after-all", "-mlir-timing"])
    out, err = capsys.readouterr()
    assert not out and "IR Dump After cse" in err and "Total" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-canonicalise"], "Did you mean 'canonicalize'"),
        (["-cse=fast"], "takes none"),
        (["-tf-replicate-to-island=legacy-graph-export=maybe"], "true or false"),
        (["-pass-pipeline=builtin.module(cse"], "cannot be read"),
        (["-tf-promote-resources-to-args=functions=mian"], "Did you mean 'main'"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    with pytest.raises(tfkiln.Error, match=message):
        tfkiln.opt(GOOD, flags)


def test_a_call_that_does_not_fit_is_refused():
    with pytest.raises(tfkiln.Error, match="@missing, which is not defined"):
        tfkiln.opt(example("inline").replace("f = @activation", "f = @missing"), ["-inline"])


def test_the_command_reads_standard_input_as_windows_saves_it():
    text = ("\ufeff" + f"{GOOD}// -----\n{GOOD}".replace("\n", "\r\n")).encode()
    command = [sys.executable, "-m", "tfkiln", "opt", "-cse", "-split-input-file"]
    assert subprocess.run(command, input=text, capture_output=True, check=True).stdout.count(b"tf.Tanh") == 2


# Control flow

PROGRAM = """
!list = tensor<!tf_type.variant<tensor<2xf32>>>
!var = tensor<!tf_type.resource<tensor<2xf32>>>
!i = tensor<i32>
!v = tensor<2xf32>
func.func @main(%n: !i, %x: !v) -> (tensor<*xf32>, !v) {
  %shape = "tf.Const"() {value = dense<2> : tensor<1xi32>} : () -> tensor<1xi32>
  %any = "tf.Const"() {value = dense<-1> : !i} : () -> !i
  %var = "tf.VarHandleOp"() {shared_name = "v"} : () -> !var
  "tf.AssignVariableOp"(%var, %x) : (!var, !v) -> ()
  %empty = "tf.EmptyTensorList"(%shape, %any) : (tensor<1xi32>, !i) -> !list
  %0:3 = "tf.While"(%n, %empty, %var) {cond = @cond, body = @body, is_stateless = false}
      : (!i, !list, !var) -> (!i, !list, !var)
  %1 = "tf.StatefulPartitionedCall"(%0#1, %0#2) {f = @push} : (!list, !var) -> !list
  %2 = "tf.TensorListStack"(%1, %shape) : (!list, tensor<1xi32>) -> tensor<*xf32>
  %3 = "tf.ReadVariableOp"(%var) : (!var) -> !v
  return %2, %3 : tensor<*xf32>, !v
}
func.func private @cond(%n: !i, %list: !list, %var: !var) -> !i { return %n : !i }
func.func private @body(%n: !i, %list: !list, %var: !var) -> (!i, !list, !var) {
  %one = "tf.Const"() {value = dense<1> : !i} : () -> !i
  %left = "tf.Sub"(%n, %one) : (!i, !i) -> !i
  %0 = "tf.If"(%left, %list, %var) {then_branch = @push, else_branch = @skip, is_stateless = false}
      : (!i, !list, !var) -> !list
  return %left, %0, %var : !i, !list, !var
}
func.func private @push(%list: !list, %var: !var) -> !list {
  %0 = "tf.ReadVariableOp"(%var) : (!var) -> !v
  "tf.AssignAddVariableOp"(%var, %0) : (!var, !v) -> ()
  %1 = "tf.TensorListPushBack"(%list, %0) : (!list, !v) -> !list
  return %1 : !list
}
func.func private @skip(%list: !list, %var: !var) -> !list { return %list : !list }
"""


@pytest.mark.parametrize(
    ("flags", "gone", "kept"),
    [
        ("-tf-functional-control-flow-to-regions=allow-passthrough-args", "While", "WhileRegion"),
        ("-tf-functional-control-flow-to-regions -inline -tf-region-control-flow-to-functional", "IfRegion", "If"),
        ("-tf-functional-control-flow-to-cfg", "If", "cond_br"),
        ("-tf-resource-op-lifting", "AssignAddVariableOp", "While"),
        ("-tf-tensor-list-ops-decomposition", "TensorListPushBack", "StatefulPartitionedCall"),
        ("-tfl-lower-static-tensor-list=enable-dynamic-update-slice", "EmptyTensorList", "XlaDynamicUpdateSlice"),
        ("-tf-functional-control-flow-to-regions -inline -tf-shape-inference -canonicalize -cse", "call", "IfRegion"),
    ],
)
def test_a_loop_with_a_branch_a_call_a_list_and_a_variable(flags, gone, kept, tmp_path):
    after = kinds(keeps_results(PROGRAM, flags.split(), tmp_path))
    assert gone not in after and kept in after


def test_shapes_are_joined_over_iterations_and_calls():
    types = [
        value.type.dims
        for value in parse_module(tfkiln.opt(PROGRAM, ["-tf-shape-inference"])).functions["main"].results
    ]
    assert list(map(str, types)) == ["(?, 2)", "(2,)"]


def test_a_list_that_cannot_be_lowered_may_pass_through():
    text = example("tfl-lower-static-tensor-list").replace("-> tensor<4x2xf32> {", "-> !list {")
    text = text.replace("return %2 : tensor<4x2xf32>", "return %1 : !list")
    with pytest.raises(tfkiln.Error, match="takes a list whole"):
        tfkiln.opt(text, ["-tfl-lower-static-tensor-list"])
    assert tfkiln.opt(text, ["-tfl-lower-static-tensor-list=allow-tensorlist-pass-through"]) == tfkiln.opt(text, [])


# Passes that change how a function is called


def test_a_promoted_variable_is_an_argument_and_a_result(tmp_path):
    after = tfkiln.opt(example("tf-promote-resources-to-args"), ["-tf-promote-resources-to-args"])
    results = load_text(after, tmp_path).compile("reference")({"arg0": 2.0, "arg1": 5.0})
    assert [results["output_0"], results["output_1"]] == [5, 7]


def test_a_promoted_handle_is_the_callers_to_give(tmp_path):
    before = example("tf-promote-var-handles-to-args")
    caller = """!handle = tensor<!tf_type.resource<tensor<f32>>>
    func.func @caller(%x: tensor<f32>) -> tensor<f32> {{
      %v = "tf.VarHandleOp"() {{shared_name = "total"}} : () -> !handle
      "tf.AssignVariableOp"(%v, %x) : (!handle, tensor<f32>) -> ()
      %0 = call @main{} -> tensor<f32>
      %1 = "tf.ReadVariableOp"(%v) : (!handle) -> tensor<f32>
      return %1 : tensor<f32>
    }}"""
    after = tfkiln.opt(before, ["-tf-promote-var-handles-to-args"]).removeprefix("module {").rstrip().removesuffix("}")
    assert "VarHandleOp" not in after
    got = run_text(caller.format("(%x, %v) : (tensor<f32>, !handle)") + after, tmp_path)
    assert_same_results(got, run_text(caller.format("(%x) : (tensor<f32>)") + before, tmp_path))


# Devices


def test_a_copy_in_a_tpus_layout_holds_the_same_values(tmp_path):
    def with_stand_ins(text):
        """There is no TPU here, so its ops give way to ones that run."""
        module = parse_module(text)
        (function,) = module.functions.values()
        function.arguments[0].type = function.results[0].type
        for op in function.walk():
            if op.kind in ("IteratorGetNext", "TPUExecute"):
                op.name = "tf.Sin"
                op.set_operands(op.operands[:1])
            elif op.kind == "_TPUCompileMlir":
                op.name, op.attrs = "tf.IdentityN", {}
                op.set_operands([Emitter.ahead_of(op).constant(0)] * 2)
        return print_module(module)

    before = example("tf-tpu-dynamic-layout-pass")
    after = tfkiln.opt(before, ["-tf-tpu-dynamic-layout-pass"])
    assert "TPUCopyWithLayout" in after and r'"\0A\04H\01\08\01"' in after
    assert_same_results(run_text(with_stand_ins(after), tmp_path), run_text(with_stand_ins(before), tmp_path))


@pytest.mark.parametrize(("kernel", "low", "high", "block"), [(7, 3, 3, 2), (3, 0, 1, 2), (4, 2, 2, 3)])
def test_space_to_depth_keeps_the_kernels_gradient(kernel, low, high, block, tmp_path):
    size = 12 + low + high
    count = (size - kernel) // block + 1
    attrs = f'{{padding = "VALID", strides = [1, {block}, {block}, 1]}}'
    text = f"""!x = tensor<1x12x12x3xf32>
    !p = tensor<1x{size}x{size}x3xf32>
    !w = tensor<{kernel}x{kernel}x3x2xf32>
    !y = tensor<1x{count}x{count}x2xf32>
    func.func @main(%x: !x, %w: !w) -> !w {{
      %0 = "tf_device.cluster_func"(%x, %w) {{func = @f}} : (!x, !w) -> !w
      return %0 : !w
    }}
    func.func private @f(%x: !x, %w: !w) -> !w {{
      %edge = arith.constant dense<[[0, 0], [{low}, {high}], [{low}, {high}], [0, 0]]> : tensor<4x2xi32>
      %shape = arith.constant dense<[{kernel}, {kernel}, 3, 2]> : tensor<4xi32>
      %p = "tf.Pad"(%x, %edge) : (!x, tensor<4x2xi32>) -> !p
      %y = "tf.Conv2D"(%p, %w) {attrs} : (!p, !w) -> !y
      %g = "tf.Conv2DBackpropFilter"(%p, %shape, %y) {attrs} : (!p, tensor<4xi32>, !y) -> !w
      return %g : !w
    }}"""
    after = tfkiln.opt(text, ["-tf-tpu-space-to-depth-pass"])
    assert "SpaceToDepth" in after
    np.testing.assert_allclose(run_text(after, tmp_path)[0], run_text(text, tmp_path)[0], atol=1e-3)


def test_marked_ops_are_extracted(tmp_path):
    flags = ["-tf-mark-ops-for-outside-compilation", "-tf-extract-outside-compilation"]
    after = keeps_results(example("tf-mark-ops-for-outside-compilation"), flags, tmp_path)
    assert after.index("StringLength") < after.index("tf_device.cluster") < after.index("tf.Exp")


def test_a_convolution_of_widened_bytes(tmp_path):
    text = """func.func @main(%x: tensor<1x5x4x3xi8>, %w: tensor<2x3x3x2xi8>) -> tensor<*xi32> {
      %zero = arith.constant dense<-7> : tensor<i32>
      %0 = "tf.Cast"(%x) : (tensor<1x5x4x3xi8>) -> tensor<1x5x4x3xi32>
      %1 = "tf.Sub"(%0, %zero) : (tensor<1x5x4x3xi32>, tensor<i32>) -> tensor<1x5x4x3xi32>
      %2 = "tf.Cast"(%w) : (tensor<2x3x3x2xi8>) -> tensor<2x3x3x2xi32>
      %3 = "tf.Conv2D"(%1, %2) {padding = "SAME", strides = [1, 2, 2, 1]}
          : (tensor<1x5x4x3xi32>, tensor<2x3x3x2xi32>) -> tensor<*xi32>
      return %3 : tensor<*xi32>
    }"""
    for program in (text, text.replace("Conv2D", "DepthwiseConv2dNative")):
        assert "XlaConvV2" in keeps_results(program, ["-quant-replace-cast-hacks-with-tf-xla-ops"], tmp_path)


# Other vocabularies, run by their own runtimes


@pytest.mark.parametrize("name", ["tfl-legalize-tf", "tfl-prepare-composite-funcs-tf"])
def test_litert_runs_the_tfl_ops(name, tmp_path):
    after = tfkiln.opt(example(name), [f"-{name}"])
    assert "tfl." in after and '"tf.' not in after
    assert_same_results(run_in_litert(after, tmp_path), run_text(example(name), tmp_path))


def test_a_reduced_tfl_loop(tmp_path):
    before = example("tfl-reduce-while")
    after = tfkiln.opt(before, ["-tfl-reduce-while"])
    assert "tfl.add" not in after
    assert_same_results(run_in_litert(after, tmp_path), run_in_litert(before, tmp_path))


def test_four_bits_hold_the_same_numbers():
    before, flags = example("tfl-reduce-type-precision"), ["-tfl-reduce-type-precision"]
    tables = [
        parse_module(text).functions["main"].body.first.result.constant for text in (before, tfkiln.opt(before, flags))
    ]
    assert tables[1].dtype.name == "int4" and tables[0].tolist() == tables[1].astype(np.int8).tolist()
    assert "i4" not in tfkiln.opt(before.replace("-8", "-9"), flags)


def test_custom_list_ops_stand_for_the_same_ops(tmp_path, capsys):
    before = example("tfl-legalize-tensorlist")
    module = parse_module(tfkiln.opt(before, ["-tfl-legalize-tensorlist"]))
    customs = [op for op in module.walk() if op.name == "tfl.custom"]
    for op in customs:  # LiteRT's Python package does not register these kernels.
        op.name, op.attrs = f"tf.{op.attrs['custom_code']}", {}
    assert len(customs) == 3
    assert_same_results(run_text(print_module(module), tmp_path), run_text(before, tmp_path))
    assert "tfl.custom" not in tfkiln.opt(before.replace("f32", "f64"), ["-tfl-legalize-tensorlist"])
    assert "all lists stay" in capsys.readouterr().err


def test_tensorflow_runs_the_stablehlo(tmp_path):
    before = example("xla-legalize-tf")
    (function,) = parse_module(before).functions.values()
    (tmp_path / "after.stablehlo").write_text(tfkiln.opt(before, ["-xla-legalize-tf"]))
    assert_same_results(
        call_module(tmp_path / "after.stablehlo", *made_up_inputs(function)), run_text(before, tmp_path)
    )
