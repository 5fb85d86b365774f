"""Tables whose keys are strings, laid out while compiling. `text_tables.h` describes the layout."""

from dataclasses import dataclass

import numpy as np

from tfkiln import core
from tfkiln.backends.native.text.calls import Literal, TextBuilder, literal, text_kernel
from tfkiln.core import Tensor
from tfkiln.ir import Array
from tfkiln.ir.dtypes import I32
from tfkiln.tf.host_ops.hashing import murmur_hashes
from tfkiln.tf.passes.embedded_tables import EMBEDDED_LOOKUP


@dataclass(frozen=True)
class Layout:
    """`order` has the original place of each key, as the table holds them."""

    order: Array
    shift: int
    buckets: Array
    hashes: Array
    keys: Array

    @staticmethod
    def of(keys: Array) -> "Layout":
        """There are two to four buckets for each key, so most searches end at their first comparison."""
        hashes, bits = murmur_hashes(keys), len(keys).bit_length() + 1
        order = hashes.argsort(kind="stable")
        buckets = np.searchsorted(hashes[order] >> 64 - bits, np.arange((1 << bits) + 1, dtype=np.uint64))
        return Layout(order, 64 - bits, buckets.astype(np.int32), hashes[order], keys[order])

    def as_argument(self, b: TextBuilder) -> Literal:
        arrays = (b.emit("constant", value=array) for array in (self.buckets, self.hashes, self.keys))
        return literal("kiln_string_table", self.shift, *arrays)


@text_kernel(EMBEDDED_LOOKUP)
def look_up(b: TextBuilder, keys: Tensor, values: Tensor, wanted: Tensor, default: Tensor) -> Tensor:
    assert keys.constant is not None
    if keys.value not in b.layouts:
        b.layouts[keys.value] = Layout.of(keys.constant)
    layout = b.layouts[keys.value]
    positions = b.each("kiln_look_up", wanted, layout.as_argument(b), gives=I32)
    if values.constant is not None:
        values = b.emit("constant", value=values.constant[layout.order])
    else:  # A large table whose values are all the same.
        values = core.gather(values, b.constant(layout.order))
    default = core.reshape(default, ()) if default.size == 1 else core.conform(default, wanted.shape, "the default")
    return core.select(positions < 0, default, core.gather(values, positions))
