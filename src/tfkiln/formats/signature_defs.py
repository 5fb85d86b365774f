"""The tensors of a `SignatureDef`. A sparse or ragged input or output is several."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class Part(NamedTuple):
    """The tensor's name is the field `field` of the message `holder`."""

    key: str
    holder: Any
    field: str


def parts_of(infos: Mapping[str, Any]) -> Iterator[Part]:
    """A signature is a map, which has no order. This one is by key, with `output_2` before `output_10`."""
    for key in sorted(infos, key=_with_padded_numbers):
        info = infos[key]
        if info.HasField("coo_sparse"):
            for part in ("indices", "values", "dense_shape"):
                yield Part(f"{key}_{part}", info.coo_sparse, f"{part}_tensor_name")
        elif info.HasField("composite_tensor"):
            yield from parts_of({f"{key}_{i}": part for i, part in enumerate(info.composite_tensor.components)})
        else:
            yield Part(key, info, "name")


def _with_padded_numbers(key: str) -> tuple[str, str]:
    return re.sub("[0-9]+", lambda number: number[0].zfill(20), key), key
