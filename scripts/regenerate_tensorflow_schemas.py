"""Rewrite the data files of `tfkiln.formats` from the installed TensorFlow: its message types and op signatures.

TensorFlow Serving's message types come from the package tensorflow-serving-api.

Run it after raising the TensorFlow version that the tests use: python scripts/regenerate_tensorflow_schemas.py
"""

import importlib
import re
from pathlib import Path

from google.protobuf import descriptor_pb2, text_format
from tensorflow.core.example import example_pb2
from tensorflow.core.framework import op_def_pb2, tensor_slice_pb2
from tensorflow.core.protobuf import saved_model_pb2, tensor_bundle_pb2, trackable_object_graph_pb2
from tensorflow.python.client import pywrap_tf_session
from tensorflow_serving.apis import model_service_pb2, prediction_log_pb2, prediction_service_pb2

FORMATS = Path(__file__).resolve().parents[1] / "src" / "tfkiln" / "formats"
ROOTS = (saved_model_pb2, tensor_bundle_pb2, tensor_slice_pb2, trackable_object_graph_pb2, example_pb2)
SERVING_ROOTS = (model_service_pb2, prediction_log_pb2, prediction_service_pb2)
# The package leaves out the messages of two configuration files. Those are only ever text, so numbers do not matter.
CONFIGURATIONS = {
    "BatchingParameters": {
        **dict.fromkeys(
            (
                "max_batch_size",
                "batch_timeout_micros",
                "max_enqueued_batches",
                "num_batch_threads",
                "max_execution_batch_size",
            ),
            'type_name: ".google.protobuf.Int64Value"',
        ),
        "thread_pool_name": 'type_name: ".google.protobuf.StringValue"',
        "enable_large_batch_splitting": 'type_name: ".google.protobuf.BoolValue"',
        "allowed_batch_sizes": "type: TYPE_INT64 label: LABEL_REPEATED",
        "pad_variable_length_inputs": "type: TYPE_BOOL",
    },
    "PrometheusConfig": {"enable": "type: TYPE_BOOL", "path": "type: TYPE_STRING"},
    "MonitoringConfig": {"prometheus_config": 'type_name: ".tensorflow.serving.PrometheusConfig"'},
}

TOKENISERS = re.compile("UTF8$|RegexSplit|Wordpiece|FastBert|Sentencepiece|WhitespaceTokenize.*V2|RoundRobinTrim")


def message_types(roots, known=()) -> descriptor_pb2.FileDescriptorSet:
    """The files of `roots` and all that they import, each after its imports, but for those that are `known`."""
    files = descriptor_pb2.FileDescriptorSet()
    seen = {file.name for file in known}

    def add(file) -> None:
        if file.name not in seen:
            seen.add(file.name)
            for dependency in file.dependencies:
                add(dependency)
            copy = files.file.add()
            file.CopyToProto(copy)
            copy.ClearField("options")

    for root in roots:
        add(root.DESCRIPTOR)
    return files


def serving_types() -> descriptor_pb2.FileDescriptorSet:
    files = message_types(SERVING_ROOTS, known=message_types(ROOTS).file)
    file = files.file.add(name="configurations", package="tensorflow.serving", syntax="proto3")
    file.dependency.append("google/protobuf/wrappers.proto")
    for name, fields in CONFIGURATIONS.items():
        message = file.message_type.add(name=name)
        for number, (field, description) in enumerate(fields.items(), 1):
            text_format.Merge(description, message.field.add(name=field, number=number, label="LABEL_OPTIONAL"))
    return files


def registered_ops() -> op_def_pb2.OpList:
    return op_def_pb2.OpList.FromString(pywrap_tf_session.TF_GetBuffer(pywrap_tf_session.TF_GetAllOpList()))


def op_signatures() -> op_def_pb2.OpList:
    """TensorFlow's, and those of tensorflow-text's tokenisers, which importing it registers."""
    ops = registered_ops()
    importlib.import_module("tensorflow_text")
    own = {op.name for op in ops.op}
    ops.op.extend(op for op in registered_ops().op if op.name not in own and TOKENISERS.search(op.name))
    ops.op.sort(key=lambda op: op.name)
    for op in ops.op:
        for field in ("summary", "description", "deprecation"):
            op.ClearField(field)
        for part in (*op.input_arg, *op.output_arg, *op.attr):
            part.ClearField("description")
    return ops


if __name__ == "__main__":
    (FORMATS / "message_types.pb").write_bytes(message_types(ROOTS).SerializeToString(deterministic=True))
    (FORMATS / "serving_types.pb").write_bytes(serving_types().SerializeToString(deterministic=True))
    (FORMATS / "op_signatures.pb").write_bytes(op_signatures().SerializeToString(deterministic=True))
