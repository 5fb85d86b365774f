"""The flags that run the compiler's own passes."""

import re

import pytest
from support.paths import ROOT
from support.programs import assert_same_results, run_text

import tfkiln
from tfkiln import pipeline
from tfkiln.opt_tool.pipeline_flags import pipeline_flags
from tfkiln.passes.optimise import OPTIMISATIONS

LOOP = (ROOT / "docs" / "examples" / "passes" / "tf-tensor-list-ops-decomposition.mlir").read_text()
STATE = (ROOT / "docs" / "examples" / "passes" / "tf-resource-op-lifting.mlir").read_text()
LAYER = """!v = tensor<3x4xf32>
func.func @main(%x: !v) -> !v {
  %w = "tf.Const"() {value = dense<0.5> : tensor<4x4xf32>} : () -> tensor<4x4xf32>
  %0 = "tf.MatMul"(%x, %w) : (!v, tensor<4x4xf32>) -> !v
  %1 = "tf.Sigmoid"(%0) : (!v) -> !v
  %2 = "tf.Mul"(%0, %1) : (!v, !v) -> !v
  %3 = "tf.Exp"(%x) : (!v) -> !v
  %4 = "tf.Exp"(%x) : (!v) -> !v
  %5 = "tf.Mul"(%3, %4) : (!v, !v) -> !v
  %6 = "tf.Sub"(%5, %2) : (!v, !v) -> !v
  return %6 : !v
}"""
BEFORE_NATIVE = [flag.name for flag in pipeline_flags() if flag.group in ("prepare", "lower", "optimise")]


def passes_run(text, flags, capsys):
    tfkiln.opt(text, [*flags, "-mlir-print-ir-after-all"])
    return re.findall(r"IR Dump After (\S+)", capsys.readouterr().err)


@pytest.mark.parametrize("text", [LOOP, STATE, LAYER], ids=["loop", "state", "layer"])
def test_the_text_after_each_pass_runs_and_gives_the_same_results(text, tmp_path):
    expected = run_text(text, tmp_path)
    for after in dict.fromkeys(tfkiln.opt(text, [f"-{name}"]) for name in dict.fromkeys(BEFORE_NATIVE)):
        assert_same_results(run_text(after, tmp_path), expected)


def test_the_stages_give_what_convert_writes(tmp_path):
    (tmp_path / "tf.mlir").write_text(LOOP)
    tfkiln.load(tmp_path / "tf.mlir").convert(tmp_path / "core.mlir", strip_debug_info=True)
    written = (tmp_path / "core.mlir").read_text()
    assert tfkiln.opt(LOOP, ["-optimise"]).splitlines()[1:] == written.splitlines()[1:]


def test_a_stage_runs_every_pass_up_to_its_end(capsys):
    assert passes_run(LAYER, ["-optimise"], capsys) == BEFORE_NATIVE
    assert passes_run(LAYER, [f"-{name}" for name in BEFORE_NATIVE], capsys) == BEFORE_NATIVE
    assert len(BEFORE_NATIVE) == len(pipeline.tf_passes()) + len(OPTIMISATIONS) + 2


def test_an_optimisation_runs_alone_and_in_any_order(capsys):
    flags = ["-optimise-recognise-composites", "-optimise-simplify"]
    assert passes_run(LAYER, flags, capsys)[-3:] == ["lower-to-core", *(flag[1:] for flag in flags)]
    core = tfkiln.opt(LAYER, ["-lower"])
    assert "core.swish" not in core and "core.swish" in tfkiln.opt(core, flags[:1])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-lower", "-prepare-flatten"], "comes too late"),
        (["-optimise", "-lower"], "comes too late"),
        (["-optimize"], "Did you mean 'optimise'"),
        (["-lower=fast"], "takes no options"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    with pytest.raises(tfkiln.Error, match=message):
        tfkiln.opt(LAYER, flags)


def test_every_pass_says_what_it_does():
    assert [flag.name for flag in pipeline_flags() if not flag.manual.partition("\n")[0].endswith(".")] == []


def test_assets_stay_in_the_text():
    asset = """
    "tfkiln.asset"() {path = "assets/a.txt"} : () -> ()
    "tfkiln.file"() {path = "assets/a.txt", content = #tfkiln.bytes<"0x4142">} : () -> ()
    """
    after = tfkiln.opt(asset + LAYER, ["-prepare"])
    assert "0x4142" in after and after.count('"assets/a.txt"') == 2


def test_the_pass_in_the_guide_works(monkeypatch):
    guide = {}
    exec((ROOT / "docs" / "adding-a-pass.md").read_text().split("```python")[1].split("```")[0], guide)
    flags = "tfkiln.opt_tool.pipeline_flags"
    monkeypatch.setattr(f"{flags}.OPTIMISATIONS", [*OPTIMISATIONS, guide["merge_exponentials"]])
    after = tfkiln.opt(LAYER, ["-optimise-merge-exponentials"])
    assert re.search(r'"core.add"\(%arg0, %arg0\).*\n.*"core.exp"', after)


def test_the_native_passes_show_kernels_and_nests():
    after = tfkiln.opt(LAYER, ["-native"])
    assert re.search(r"//   kiln_\w+\(thread, .*%arg0", after)
    assert re.search(r"//   for i0 < 12:.*vectorise i0", after) and re.search(r"t\d = exp\(t\d\)", after)
    with pytest.raises(tfkiln.Error, match="cannot be read back"):
        tfkiln.opt(after, ["-optimise"])
    with pytest.raises(tfkiln.Error, match="Put it before the native passes"):
        tfkiln.opt(LAYER, ["-native-fuse", "-cse"])


@pytest.mark.parametrize(
    "name", ["tf-tensor-list-ops-decomposition", "tf-extract-outside-compilation", "xla-legalize-tf"]
)
def test_every_step_down_to_c_can_be_printed(name, capsys):
    text = (ROOT / "docs" / "examples" / "passes" / f"{name}.mlir").read_text()
    assert "kiln_status kiln_main(" in tfkiln.opt(text, ["-emit-c", "-mlir-print-ir-after-all"])
    dumps = capsys.readouterr().err
    assert "After native-insert-copies" in dumps and "%undefined" not in dumps and "unprintable" not in dumps
