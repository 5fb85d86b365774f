"""Whole models that are built afresh with TensorFlow, on every back end and export."""

import importlib
import re
import sys

import pytest
from build_cases import build
from check import verdict
from engines import OURS, Case
from support.paths import ROOT

sys.path.append(str(ROOT / "benchmarks" / "recipes"))

SUITES = {name: importlib.import_module(name).CASES for name in ("features", "reports", "more_reports", "applications")}
QUICK = ("lstm_dynamic_time", "tf1_loop_gradient", "train_step_adam", "kv_cache_slice_update", "eigenvalues_any_scale")
QUICK_ENGINES = ("reference", "xla", "native", "tflite")
REFUSED = {
    "ctc_beam_transcript": dict.fromkeys(["tflite", "c"], "CTCBeamSearchDecoder"),
    "dataset_flat_map_reduce": dict.fromkeys(["tflite", "c"], "TensorSliceDataset"),
    "dataset_iterator": dict.fromkeys(["tflite", "c"], "TensorSliceDataset"),
    "float64_ridge_solve": {"tflite": "on float64"},
    "many_dtypes": {"tflite": "Pow on float64"},
    "parse_example": {"tflite": "ParseExampleV2"},
    "tabular_preprocessing": {"tflite": "SparseCross"},
    "text_lookup_ragged": {"tflite": "StringLower"},
}
"""By model and engine, a part of the refusal. Nothing else may be refused, and these must be."""


def outcomes(recipe, name, engines, folder):
    build(recipe, folder / name, fixed=False)
    return {engine: verdict(engine, Case(folder / name)) for engine in engines}


@pytest.mark.parametrize("name", QUICK)
def test_a_few_models(name, tmp_path):
    (recipe,) = (recipes[name] for recipes in SUITES.values() if name in recipes)
    assert outcomes(recipe, name, QUICK_ENGINES, tmp_path) == dict.fromkeys(QUICK_ENGINES, "ok")


def _every_model():
    for suite, recipes in SUITES.items():
        for name, recipe in recipes.items():
            yield pytest.param(name, recipe, id=name, marks=[pytest.mark.very_slow] * (suite == "applications"))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "recipe"), list(_every_model()))
def test_every_model_on_every_engine(name, recipe, tmp_path):
    for engine, outcome in outcomes(recipe, name, OURS, tmp_path).items():
        if refusal := REFUSED.get(name, {}).get(engine):
            assert re.match(f"refused.*{refusal}", outcome, re.DOTALL), engine
        else:
            assert outcome == "ok", engine
