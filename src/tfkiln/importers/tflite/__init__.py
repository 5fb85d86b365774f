"""Reads `.tflite` files. Each builtin is spelt in `tf.*` ops, so that the rest is as for any other model."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from tfkiln.errors import Error, InvalidError, did_you_mean
from tfkiln.formats.flatbuffer import Table
from tfkiln.formats.flatbuffer_model import read_model, read_packed_files
from tfkiln.importers.tflite.cutting import cut
from tfkiln.importers.tflite.signatures import Ends, attachments_of, signatures_of
from tfkiln.importers.tflite.subgraphs import ModelReader
from tfkiln.ir import Array, DType, Module, Op
from tfkiln.tf import vocabulary
from tfkiln.tf.validation import check_structure, signature_fault


def import_tflite(
    path: Path, signature: str | None = None, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None
) -> Module:
    return import_tables(partial(read_model, path), path, signature, inputs, outputs)


def import_tables(
    read: Callable[[], tuple[Table, Sequence[Array]]],
    path: Path,
    signature: str | None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
) -> Module:
    """`read` gives the tables and the buffers of the model that is in `path`."""
    try:
        model, buffers = read()
        signatures = _chosen(signatures_of(model), signature, just_one=bool(inputs or outputs))
        if inputs or outputs:
            signatures = {key: cut(model, ends, inputs or (), outputs or ()) for key, ends in signatures.items()}
        attachments = attachments_of(model, buffers, signatures, read_packed_files(path))
        module = ModelReader(model, buffers).read(signatures)
        module.attachments = attachments
        check_structure(module)
        if not all(map(_fits_its_definition, module.walk())):
            raise ValueError("an operator has the wrong number or types of tensors")
    except (
        ArithmeticError,
        AttributeError,
        InvalidError,
        LookupError,
        MemoryError,
        TypeError,
        ValueError,
        struct.error,
    ) as error:
        raise Error(f"{path} is damaged: its operators and tensors do not fit together. Convert it again.") from error
    return module


def _chosen(signatures: dict[str, Ends], key: str | None, just_one: bool) -> dict[str, Ends]:
    if key is None and just_one:
        key = next(iter(signatures)) if len(signatures) == 1 else "serving_default"
        if key not in signatures:
            raise Error(f"choose the signature to cut with --signature: {', '.join(signatures)}.")
    if key is not None and key not in signatures:
        raise Error(f"there is no signature {key!r}.{did_you_mean(key, signatures)} Choose from {list(signatures)}.")
    return signatures if key is None else {key: signatures[key]}


def _fits_its_definition(op: Op) -> bool:
    schema = vocabulary.schema(op.kind)
    if schema is None or signature_fault(op):
        return schema is None
    dtypes: dict[str, DType] = {}
    for arguments, values, groups in (
        (schema.inputs, op.operands, vocabulary.operand_groups(op)),
        (schema.outputs, op.results, vocabulary.result_groups(op)),
    ):
        for argument, group in zip(arguments, groups, strict=True):
            for value in values[group] if isinstance(group, slice) else [values[group]]:
                if argument.type_attr and dtypes.setdefault(argument.type_attr, value.type.dtype) != value.type.dtype:
                    return False
    return True
