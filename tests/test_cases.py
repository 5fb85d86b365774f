"""Whole models against TensorFlow's recorded outputs, on every back end and export."""

import pytest
from check import verdict
from engines import find_cases
from support.paths import CORPORA

CASES = {case.folder.name: case for case in find_cases([CORPORA / "cases"])}
QUICK = ("reference", "xla", "native", "tflite")
SLOW = ("c", "savedmodel", "mlir")
# Datasets, a JPEG decoder, and inputs whose rank nothing suggests.
REFUSED_BY_C = {"dataset_flat_map_reduce", "dataset_iterator", "sts_jpeg_cnn", "litert_if"}


def _asked_of(engine):
    """TFLite refuses the cases that decode text or records, or use datasets."""
    if engine == "tflite" and CASES:
        return sorted(CASES.keys() - {*(CORPORA / "cases" / "beyond-tflite.txt").read_text().split()})
    return sorted(CASES.keys() - (REFUSED_BY_C if engine == "c" else set()))


def _parameters():
    for engine in (*QUICK, *SLOW):
        for name in _asked_of(engine):
            yield pytest.param(engine, name, marks=[pytest.mark.slow] * (engine in SLOW))


@pytest.mark.parametrize(("engine", "name"), list(_parameters()))
def test_case(engine, name):
    assert verdict(engine, CASES[name]) == "ok"
