"""Reads a SavedModel, a MetaGraph or a GraphDef, binary or text."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfkiln.errors import Error, did_you_mean
from tfkiln.formats.protos import message_class, parse_binary, parse_text, read_bytes
from tfkiln.importers.locating import SAVED_MODEL_FILES
from tfkiln.importers.tensorflow.meta_graph import import_meta_graph
from tfkiln.ir import Module

_TEXT_SUFFIXES = (".pbtxt", ".txt", ".pbtext", ".prototxt", ".textproto", ".txtpb")
# The fields with which each kind of text file can begin.
_OPENINGS = {
    "SavedModel": ("saved_model_schema_version", "meta_graphs"),
    "MetaGraphDef": ("meta_info_def", "graph_def"),
    "GraphDef": ("node", "library", "versions"),
}


def import_tensorflow(
    path: Path,
    signature: str | None,
    tags: Sequence[str] | None,
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
    with_gradients: bool,
) -> Module:
    message = _read(path)
    graph_def = checkpoint = assets = None
    if message.DESCRIPTOR.name == "SavedModel":
        meta_graph = _tagged(message.meta_graphs, tags)
        checkpoint, assets = path.parent / "variables" / "variables", path.parent / "assets"
    elif message.DESCRIPTOR.name == "MetaGraphDef":
        meta_graph, checkpoint = message, path.with_suffix("")
    else:
        meta_graph, graph_def = message_class("MetaGraphDef")(), message
    return import_meta_graph(
        graph_def or meta_graph.graph_def,
        meta_graph,
        checkpoint=checkpoint,
        assets=assets,
        signature=signature,
        inputs=inputs,
        outputs=outputs,
        with_gradients=with_gradients,
    )


def _read(path: Path) -> Any:
    """The file's content decides what it is, since frozen graphs are often called saved_model.pb and the like."""
    data = read_bytes(path)
    if path.suffix.lower() not in _TEXT_SUFFIXES:
        likeliest = "SavedModel" if path.name in SAVED_MODEL_FILES else "MetaGraphDef" if path.suffix == ".meta" else ""
        for kind in sorted(("GraphDef", "SavedModel", "MetaGraphDef"), key=lambda kind: kind != likeliest):
            message = parse_binary(kind, data)
            if message is not None and _has_nodes(message):
                return message
    if message := _read_text(path):
        return message
    if path.suffix.lower() in _TEXT_SUFFIXES:
        raise Error(f"{path} is not a TensorFlow graph as UTF-8 text. If it is one, save it again as UTF-8.")
    raise Error(f"{path} is not a TensorFlow model, or is cut short. Copy or download it again.")


def _read_text(path: Path) -> Any | None:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        return None
    opening = re.match(r"(?:\s|#.*\n)*+(\w+)", text)
    for kind, fields in _OPENINGS.items():
        if opening and opening[1] in fields:
            try:
                message = parse_text(kind, text)
            except Error as error:
                raise Error(f"{path} is damaged or cut short, at line {error}") from error
            return message if _has_nodes(message) else None
    return None


def _has_nodes(message: Any) -> bool:
    if message.DESCRIPTOR.name == "SavedModel":
        return any(map(_has_nodes, message.meta_graphs))
    graph = message.graph_def if message.DESCRIPTOR.name == "MetaGraphDef" else message
    return bool(graph.node and graph.node[0].op)


def _tagged(meta_graphs: Sequence[Any], tags: Sequence[str] | None) -> Any:
    offered = [set(meta_graph.meta_info_def.tags) for meta_graph in meta_graphs]
    wanted = set(tags or ["serve"])
    if wanted in offered:
        return meta_graphs[offered.index(wanted)]
    if not tags and set() in offered:
        return meta_graphs[offered.index(set())]  # A TensorFlow 1 Hub module's graph for inference.
    if not tags and len(meta_graphs) == 1:
        return meta_graphs[0]
    known = sorted(set().union(*offered))
    hint = "".join(did_you_mean(tag, known) for tag in sorted(wanted.difference(known)))
    listed = "; ".join(" ".join(f"--tag {tag}" for tag in sorted(choice)) for choice in offered)
    raise Error(f"the model has no graph tagged {', '.join(sorted(wanted))}.{hint} Choose one of: {listed}")
