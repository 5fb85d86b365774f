"""Ops that are refused by name, because of what they would need or do."""

import re
from typing import Any

from tfkiln.core import Builder
from tfkiln.errors import UnsupportedError
from tfkiln.formats.protos import op_registry
from tfkiln.ir import Op
from tfkiln.tf.lowering import lowers

_CUT = "Cut the model around it with --input and --output."


@lowers("PyFunc", "PyFuncStateless", "EagerPyFunc")
def python(b: Builder, *_: Any, op: Op) -> None:
    raise UnsupportedError(f"{op.kind} calls Python code, which is not saved with a model and is never run.", _CUT)


@lowers("WriteFile", "Save", "SaveV2", "SaveSlices", "MergeV2Checkpoints", "CreateSummaryFileWriter")
@lowers("DatasetToTFRecord", "SaveDataset", "SaveDatasetV2", "SnapshotDataset", "SnapshotDatasetV2")
def writer(b: Builder, *_: Any, op: Op) -> None:
    raise UnsupportedError(f"{op.kind} writes a file, which a model may not do.", _CUT)


@lowers(*filter(re.compile("TPUEmbedding|SparseCore|^XlaSparseDense").search, op_registry()))
def embedding_hardware(b: Builder, *_: Any, op: Op) -> None:
    raise UnsupportedError(
        f"{op.kind} needs a TPU's embedding hardware.",
        "Export the model for CPU serving, with its tables as variables.",
    )
