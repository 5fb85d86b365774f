"""What a model's file holds beside its computation. An export to the same format keeps it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tfkiln.formats.flatbuffer_runtimes import Runtime


class TfliteEnds(NamedTuple):
    """A signature's tensors by their keys, in the order that its `SignatureDef` lists them."""

    inputs: dict[str, dict[str, Any]]
    outputs: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class TfliteAttachments:
    signatures: dict[str, TfliteEnds]
    main_signature: str | None
    """The one that the first subgraph computes, which is what the metadata describes."""
    metadata: list[tuple[str, bytes]]
    packed_files: list[tuple[str, bytes]]
    """Labels and vocabularies, from the zip archive that follows the flatbuffer."""
    oldest_runtime: "Runtime"


@dataclass(frozen=True)
class SavedModelAttachments:
    signature_defs: dict[str, bytes]
    extra_assets: Path
    """The folder `assets.extra`, which need not exist."""
