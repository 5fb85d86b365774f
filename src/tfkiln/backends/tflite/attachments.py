"""Gives a file that was converted from a `.tflite` file what apps rely on in that one, beside its results."""

import numpy as np

from tfkiln.formats.attachments import TfliteAttachments, TfliteEnds
from tfkiln.formats.flatbuffer import Table
from tfkiln.ir import Array

_ABOUT_THE_OLD_GRAPH = (
    "model_control_dependencies",
    "OfflineMemoryAllocation",
    "debug_metadata",
    "buffer_location",
    "LiteRtStamp",
)
"""Metadata that names operators, tensors or buffers by their numbers, which change."""
_ABOUT_THE_ENDS = "TFLITE_METADATA"
_SIDES = ("inputs", "outputs")


def attach(model: Table, buffers: list[Array], source: TfliteAttachments) -> None:
    """Restores the order of the signatures' entries, their tensors' names and scales, and the metadata."""
    places = {key: place for place, key in enumerate(source.signatures)}
    model["signature_defs"].sort(key=lambda signature: places.get(signature["signature_key"], len(places)))
    has_same_ends = False
    for signature in model["signature_defs"]:
        if ends := source.signatures.get(signature["signature_key"]):
            _restore_ends(signature, model["subgraphs"][signature["subgraph_index"]]["tensors"], ends)
            if signature["signature_key"] == source.main_signature:
                has_same_ends = [[end["name"] for end in signature[side]] for side in _SIDES] == list(map(list, ends))
    for name, data in source.metadata:
        if name not in _ABOUT_THE_OLD_GRAPH and (has_same_ends or name != _ABOUT_THE_ENDS):
            buffers.append(np.frombuffer(data, np.uint8))
            model["metadata"].append({"name": name, "buffer": len(buffers)})


def _restore_ends(signature: Table, tensors: list[Table], ends: TfliteEnds) -> None:
    for side, originals in zip(_SIDES, ends, strict=True):
        by_name = {end["name"]: end for end in signature[side]}
        signature[side] = [by_name[name] for name in originals | by_name if name in by_name]
        for name in originals.keys() & by_name.keys():
            tensor, original = tensors[by_name[name]["tensor_index"]], originals[name]
            tensor["name"] = original["name"]
            if tensor["type"] == original["type"]:
                tensor.setdefault("quantization", original["quantization"])
