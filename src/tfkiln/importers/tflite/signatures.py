"""What a file takes and gives, and what else an export should keep of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfkiln.errors import Error
from tfkiln.formats.attachments import TfliteAttachments, TfliteEnds
from tfkiln.formats.flatbuffer import Table
from tfkiln.formats.flatbuffer_runtimes import oldest_runtime
from tfkiln.importers.tflite.tensors import listed
from tfkiln.ir import Array

_SIDES = ("inputs", "outputs")


@dataclass(frozen=True)
class Ends:
    """Tensors of one subgraph by the names that the user knows them by, in the order in which apps bind them."""

    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]
    is_cut: bool = False


def signatures_of(model: Table) -> dict[str, Ends]:
    """A file that has none is called through its first subgraph, by the names of its tensors."""
    entries = listed(model["signature_defs"]) or [{"signature_key": "serving_default", "subgraph_index": 0}]
    signatures = {}
    for entry in entries:
        subgraph = model["subgraphs"][entry["subgraph_index"]]
        sides = (_in_order(subgraph, side, listed(entry.get(side))) for side in _SIDES)
        signatures[entry["signature_key"]] = Ends(entry["subgraph_index"], next(sides), next(sides))
    return signatures


def _in_order(subgraph: Table, side: str, declared: list[Table]) -> dict[str, int]:
    """Each of the subgraph's tensors on this side, under the signature's key for it or else its own name."""
    pending, named = [(end["name"], end["tensor_index"]) for end in declared], dict[str, int]()
    for position, at in enumerate(map(int, listed(subgraph[side]))):
        if pair := next((pair for pair in pending if pair[1] == at), None):
            pending.remove(pair)
        name = pair[0] if pair else subgraph["tensors"][at]["name"] or f"{side}_{at}"
        is_taken = name in named or (not pair and any(name == end["name"] for end in declared))
        named[f"{name}_{position}" if is_taken else name] = at
    return named | dict(pending)


def attachments_of(
    model: Table, buffers: Sequence[Array], signatures: dict[str, Ends], packed_files: list[tuple[str, bytes]]
) -> TfliteAttachments:
    metadata = [(entry["name"] or "", buffers[entry["buffer"]].tobytes()) for entry in listed(model["metadata"])]
    if "COMPRESSION_METADATA" in dict(metadata):
        raise Error("this file's weights are compressed for TFLite Micro. Load the file from before that step.")
    declared, kept = {entry["signature_key"]: entry for entry in listed(model["signature_defs"])}, {}
    for key, ends in signatures.items():
        tensors, sides = model["subgraphs"][ends.subgraph]["tensors"], []
        for side, named in zip(_SIDES, (ends.inputs, ends.outputs), strict=True):
            order = [end["name"] for end in listed(declared.get(key, {}).get(side)) if end["name"] in named]
            sides.append({name: _described(tensors[named[name]]) for name in (*order, *named)})
        kept[key] = TfliteEnds(*sides)
    main = next((key for key, ends in signatures.items() if ends.subgraph == 0 and not ends.is_cut), None)
    return TfliteAttachments(kept, main, metadata, packed_files, oldest_runtime(model))


def _described(tensor: Table) -> Table:
    grid = tensor["quantization"]
    if grid and grid["scale"] is not None:
        grid = {name: listed(grid[name]) for name in ("scale", "zero_point")} | {
            "quantized_dimension": grid["quantized_dimension"]
        }
        return {"name": tensor["name"], "type": tensor["type"], "quantization": grid}
    return {"name": tensor["name"], "type": tensor["type"], "quantization": None}
