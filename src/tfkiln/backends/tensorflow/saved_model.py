"""A SavedModel of one graph with signatures, which TensorFlow 1, TensorFlow 2 and TensorFlow Serving all load."""

import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from tfkiln.backends.tensorflow.graphs import Graph, serialised
from tfkiln.backends.tensorflow.nodes import shape_proto
from tfkiln.files import staged
from tfkiln.formats.attachments import SavedModelAttachments
from tfkiln.formats.checkpoint import write_checkpoint
from tfkiln.formats.protos import message_class
from tfkiln.formats.signature_defs import parts_of
from tfkiln.formats.tensors import to_proto
from tfkiln.ir import Module, PartialShape, Signature
from tfkiln.ir.dtypes import STRING
from tfkiln.tf.assets import short_names

_INIT_OP = "__saved_model_init_op"
_CHECKPOINT_V2 = 2
_PARTS_OF_A_MODEL = (
    "saved_model.pbtxt",
    "fingerprint.pb",
    "keras_metadata.pb",
    "tfhub_module.pb",
    "debug/saved_model_debug_info.pb",
    "variables/variables.index",
    "variables/variables.data-*-of-*",
)


def write_saved_model(module: Module, path: Path, strip_debug_info: bool = False) -> None:
    proto = message_class("SavedModel")(saved_model_schema_version=1)
    meta_graph = proto.meta_graphs.add(meta_info_def={"tags": ["serve"]})
    graph = Graph(module, meta_graph.graph_def, strip_debug_info)
    assets = short_names(module)
    for source, name in assets.items():
        node = graph.constant_standing_for(np.array(os.fsencode(source), object), np.array(name.encode(), object))
        meta_graph.asset_file_def.add(filename=name, tensor_info={"name": f"{node}:0"})
    originals = module.attachments.signature_defs if isinstance(module.attachments, SavedModelAttachments) else {}
    has_same_ends = []
    for key, signature in module.signatures.items():
        _add_signature(graph, key, signature, meta_graph.signature_def[key])
        original = message_class("SignatureDef").FromString(originals.get(key, b""))
        has_same_ends.append(_restore_signature(meta_graph.signature_def[key], original))
    if module.initializer:
        meta_graph.signature_def[_INIT_OP].outputs[_INIT_OP].name = graph.add_initializer(graph.names("init"))
    # A checkpoint holds every variable, even those that the initializer sets.
    values = {node: module.variables[name].saved_or_zeros() for name, node in graph.handles.items()}
    if values:
        _add_saver(graph, meta_graph)
    data = serialised(proto)
    replaces_a_model = any((path / name).is_file() for name in ("saved_model.pb", "saved_model.pbtxt"))
    with staged(path, may_replace=lambda _: replaces_a_model) as folder:
        for part in ("variables", "assets"):
            (folder / part).mkdir(parents=True)
        (folder / "saved_model.pb").write_bytes(data)
        if values:
            write_checkpoint(folder / "variables" / "variables", values)
        for source, name in assets.items():
            shutil.copyfile(source, folder / "assets" / name)
        if isinstance(module.attachments, SavedModelAttachments) and all(has_same_ends):
            _copy_files(module.attachments.extra_assets, folder / "assets.extra")
        stale = _stale_files(path, folder) if replaces_a_model else []
    for file in stale:
        file.unlink()


def _copy_files(source: Path, destination: Path) -> None:
    for file in filter(Path.is_file, source.rglob("*")):
        copy = destination / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _stale_files(old: Path, new: Path) -> list[Path]:
    """The parts of the model in `old` that would be taken to belong to the one that replaces it."""
    parts = (file for pattern in _PARTS_OF_A_MODEL for file in old.glob(pattern) if file.is_file())
    inside = (file for file in parts if file.parent.resolve().is_relative_to(old.resolve()))
    return [file for file in inside if not (new / file.relative_to(old)).exists()]


def _restore_signature(proto: Any, original: Any) -> bool:
    """Give `proto` the method and the sparse or ragged tensors of `original`, if the two have the same ends."""
    sides = (proto.inputs, original.inputs), (proto.outputs, original.outputs)
    if any({part.key for part in parts_of(old)} != set(new) for new, old in sides):
        return False
    proto.method_name = original.method_name
    for new, old in sides:
        for part in parts_of(old):
            setattr(part.holder, part.field, new[part.key].name)
        plain = {key: info.SerializeToString() for key, info in new.items() if key in old and old[key].name}
        new.clear()
        for key, info in old.items():
            new[key].ParseFromString(plain.get(key) or info.SerializeToString())
    return True


def _add_signature(graph: Graph, key: str, signature: Signature, proto: Any) -> None:
    sides = {"input": signature.inputs, "output": signature.outputs}
    names = {(side, name): graph.names(f"{key}_{name}") for side, keys in sides.items() for name in keys}
    ends = graph.add_signature(signature, names)
    proto.method_name = "tensorflow/serving/predict"
    for infos, tensors in ((proto.inputs, ends.inputs), (proto.outputs, ends.outputs)):
        for name, (tensor, type) in tensors.items():
            info = {"name": tensor, "dtype": type.dtype.tf_number, "tensor_shape": shape_proto(type.dims)}
            infos[name].CopyFrom(message_class("TensorInfo")(**info))
    for name, default in signature.defaults.items():
        proto.defaults[name].CopyFrom(to_proto(default))


def _add_saver(graph: Graph, meta_graph: Any) -> None:
    """The nodes that restore and save the variables, and the collection by which TensorFlow 2 finds those."""
    nodes, names, variables = graph.nodes, graph.names, list(graph.handles)
    dtypes = tuple(graph.module.variables[name].type.dtype for name in variables)
    default = graph.constant("save/default", np.array(b"model", object))
    prefix = nodes.add(
        names("save/filename"), "PlaceholderWithDefault", [default], dtype=STRING, shape=PartialShape(())
    )
    keys = graph.constant("save/keys", np.array([node.encode() for node in graph.handles.values()], object))
    where = [prefix, keys, graph.constant("save/slices", np.full(len(variables), b"", object))]
    restore = nodes.add(names("save/RestoreV2"), "RestoreV2", where, dtypes=dtypes)
    stores = [graph.assign(name, f"{restore}:{index}") for index, name in enumerate(variables)]
    reads = [graph.read(name) for name in variables]
    save = nodes.add(names("save/SaveV2"), "SaveV2", [*where, *reads], dtypes=dtypes)
    saver = meta_graph.saver_def
    saver.filename_tensor_name, saver.version = f"{prefix}:0", _CHECKPOINT_V2
    saver.save_tensor_name = nodes.add(names("save/saved"), "Identity", [prefix], [save], T=STRING) + ":0"
    saver.restore_op_name = nodes.add(names("save/restore_all"), "NoOp", (), stores)
    for handle, store, read in zip(graph.handles.values(), stores, reads, strict=True):
        parts = {"variable_name": f"{handle}:0", "initializer_name": store, "snapshot_name": f"{read}:0"}
        record = message_class("VariableDef")(**parts, is_resource=True)
        meta_graph.collection_def["variables"].bytes_list.value.append(record.SerializeToString())
