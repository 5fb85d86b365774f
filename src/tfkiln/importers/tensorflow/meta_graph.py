"""Turns a MetaGraph into a module. A SavedModel holds MetaGraphs, and a bare GraphDef counts as one."""

import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tfkiln.errors import Error, did_you_mean
from tfkiln.formats.attachments import SavedModelAttachments
from tfkiln.formats.graph_ends import GraphEnds
from tfkiln.formats.protos import parse_binary
from tfkiln.importers.tensorflow.nodes import Tensor, parse_tensor
from tfkiln.importers.tensorflow.restoring import Restoration
from tfkiln.importers.tensorflow.signatures import Interface, choose, translate_signature
from tfkiln.importers.tensorflow.state import add_state
from tfkiln.importers.tensorflow.traced_functions import add_call, captured_tensors, traces_of
from tfkiln.importers.tensorflow.translation import Translator
from tfkiln.ir import Module

DEFAULT_SIGNATURE = "serving_default"
_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer")


def import_meta_graph(
    graph_def: Any,
    meta_graph: Any,
    *,
    checkpoint: Path | None = None,
    assets: Path | None = None,
    signature: str | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    with_gradients: bool = False,
) -> Module:
    """`checkpoint` is the prefix of the saved variables, and `assets` the folder of files that the graph reads.

    The graph is passed separately, because putting a bare one into a MetaGraph would copy all its weights.
    """
    paths = _asset_paths(meta_graph, assets) if assets else {}
    constants = {tensor: np.array(os.fsencode(path), object) for tensor, path in paths.items()}
    translator = Translator(graph_def, constants)
    module = Module(assets=list(dict.fromkeys(paths.values())))
    if assets:
        signature_defs = {key: proto.SerializeToString() for key, proto in meta_graph.signature_def.items()}
        module.attachments = SavedModelAttachments(signature_defs, assets.absolute().with_name("assets.extra"))
    with_gradients = with_gradients and bool(graph_def.library.registered_gradients or graph_def.library.gradient)
    if with_gradients:
        from tfkiln.importers.tensorflow.custom_gradients import CustomGradients

        captured = captured_tensors(translator.graph, meta_graph)
        gradients = CustomGradients(translator, graph_def.library, meta_graph.object_graph_def, captured)

    @cache
    def restore() -> Restoration | None:
        if checkpoint and (meta_graph.saver_def.restore_op_name or Path(f"{checkpoint}.index").exists()):
            return Restoration(translator, meta_graph, checkpoint)
        return None

    ends = GraphEnds.of(graph_def)
    if not inputs and not outputs:
        inputs, outputs = ends.inputs, ends.outputs
    offered = _offered(meta_graph, translator, restore, must_have=not outputs)
    is_cut_inside = False
    for key in _chosen(list(offered), signature, inputs, outputs):
        try:
            interface = offered[key]() if key in offered else Interface()
            is_cut_inside = _is_cut_inside(translator, interface, [*(inputs or ()), *(outputs or ())])
            if (inputs or outputs or not offered) and not is_cut_inside:
                interface = choose(translator, interface, inputs, outputs)
            elif not interface.outputs and is_cut_inside:
                interface = _whole(translator, list(offered))
            function, entry = translate_signature(translator, key, interface)
            module.functions |= {callee.name: callee for callee in translator.with_callees([function])}
            module.signatures[key] = entry
        except Error as error:
            module.refused[key] = error
    if not module.signatures:
        raise module.refused.get(DEFAULT_SIGNATURE) or next(iter(module.refused.values()))
    if with_gradients:
        gradients.link(module)
    if is_cut_inside:
        from tfkiln.importers.tensorflow.cutting import cut_inside

        cut_inside(module, key, inputs or (), outputs or ())
    add_state(module, translator, ends.init_ops or _init_ops(meta_graph, translator), restore)
    return module


def _offered(
    meta_graph: Any, translator: Translator, restore: Callable[[], Restoration | None], must_have: bool
) -> dict[str, Callable[[], Interface]]:
    """The model's signatures or, if a TensorFlow 2 model has none, its traced functions."""
    keys = sorted(key for key in meta_graph.signature_def if not key.startswith("__saved_model_"))
    if keys or not meta_graph.HasField("object_graph_def"):
        return {key: partial(Interface.of, meta_graph.signature_def[key]) for key in keys}
    objects, graph = meta_graph.object_graph_def, translator.graph
    traces = traces_of(objects, DEFAULT_SIGNATURE)
    if not traces and must_have:
        raise Error(
            "the model was saved without a signature, and has no function that was traced. "
            "Save it with tf.saved_model.save(..., signatures=f)."
        )
    restoration = restore()
    captured = captured_tensors(graph, meta_graph) | (restoration.handles_of_objects() if restoration else {})
    return {key: partial(add_call, graph, objects, captured, key, trace) for key, trace in traces.items()}


def _chosen(
    keys: list[str], signature: str | None, inputs: Sequence[str] | None, outputs: Sequence[str] | None
) -> list[str]:
    """A model that is cut has one signature."""
    if signature is not None and signature not in (keys or [DEFAULT_SIGNATURE]):
        listed = ", ".join(keys or [DEFAULT_SIGNATURE])
        raise Error(f"the model has no signature {signature!r}.{did_you_mean(signature, keys)} It has: {listed}.")
    if keys and not signature and not inputs and not outputs:
        return keys
    key = signature or (keys[0] if len(keys) == 1 else DEFAULT_SIGNATURE)
    if keys and key not in keys and not outputs:
        raise Error(f"choose the signature to cut with --signature: {', '.join(keys)}.")
    return [key]


def _whole(translator: Translator, keys: list[str]) -> Interface:
    """What to cut, when no signature has been chosen."""
    if keys:
        raise Error(f"choose the signature to cut with --signature: {', '.join(keys)}.")
    return choose(translator, Interface(), None, None)


def _is_cut_inside(translator: Translator, interface: Interface, names: Sequence[str]) -> bool:
    """Whether some name can only be of something inside a function that the graph calls."""
    graph, own = translator.graph, interface.inputs | interface.outputs
    is_missing = any(name not in own and parse_tensor(name)[0] not in graph for name in names)
    return is_missing and any(node.op.endswith("PartitionedCall") for node in graph.protos.values())


def _init_ops(meta_graph: Any, translator: Translator) -> list[str]:
    """The nodes that a loader runs once. Where the file names none, a user would have run the tables' initializers."""
    if _INIT_SIGNATURE in meta_graph.signature_def:
        return [parse_tensor(info.name)[0] for info in meta_graph.signature_def[_INIT_SIGNATURE].outputs.values()]
    for key in _INIT_COLLECTIONS:
        if key in meta_graph.collection_def:
            return [parse_tensor(name)[0] for name in meta_graph.collection_def[key].node_list.value]
    nodes = translator.graph.protos
    return [name for name, node in nodes.items() if node.op == "NoOp" and name.endswith("init_all_tables")]


def _asset_paths(meta_graph: Any, folder: Path) -> dict[Tensor, Path]:
    assets = list(meta_graph.asset_file_def)
    if not assets and "saved_model_assets" in meta_graph.collection_def:
        packed = meta_graph.collection_def["saved_model_assets"].any_list.value
        assets = [asset for item in packed if (asset := parse_binary("AssetFileDef", item.value))]
    paths = {}
    for asset in assets:
        name = Path(asset.filename)
        if name.anchor or ".." in name.parts or "\0" in asset.filename:
            raise Error(f"the asset {asset.filename!r} is outside the model's folder. Export the model again.")
        paths[parse_tensor(asset.tensor_info.name)] = folder.absolute() / name
    return paths
