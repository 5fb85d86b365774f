"""Each flag's example is run before and after its pass, and the manual is kept in step with the flags."""

import pytest
from support.paths import ROOT
from support.programs import assert_same_results, run_text

import tfkiln
from tfkiln.opt_tool.manual import manual
from tfkiln.tf_opt import FLAGS

EXAMPLES = ROOT / "docs" / "examples" / "passes"
# These change how the function is called, or leave what can run here. test_flags.py runs each in its own way.
RUN_ELSEWHERE = {
    "tf-promote-resources-to-args",
    "tf-promote-var-handles-to-args",
    "tf-tpu-dynamic-layout-pass",
    "tfl-legalize-tensorlist",
    "tfl-legalize-tf",
    "tfl-prepare-composite-funcs-tf",
    "tfl-reduce-type-precision",
    "tfl-reduce-while",
    "xla-legalize-tf",
}


@pytest.mark.parametrize("name", sorted(FLAGS.keys() - RUN_ELSEWHERE))
def test_the_example_changes_and_gives_the_same_results(name, tmp_path):
    before = (EXAMPLES / f"{name}.mlir").read_text()
    after = tfkiln.opt(before, [f"-{name}"])
    assert after != tfkiln.opt(before, [])
    for seed in range(3):
        assert_same_results(run_text(after, tmp_path, seed), run_text(before, tmp_path, seed))


def test_the_manual_is_up_to_date():
    written = (ROOT / "docs" / "passes.md").read_text()
    assert written == manual(EXAMPLES), "run: python -m tfkiln.opt_tool.manual docs/examples/passes > docs/passes.md"
