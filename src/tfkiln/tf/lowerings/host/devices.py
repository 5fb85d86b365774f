"""Ops that say how a tensor is laid out over devices. On one machine they cut, join or do nothing."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.errors import UnsupportedError
from tfkiln.ir import Op
from tfkiln.ir.dtypes import I32, STRING
from tfkiln.tf.lowering import lowers


@lowers("TPUCompilationResult")
def compilation_result(b: Builder) -> Tensor:
    return b.zeros((), STRING)


@lowers("TPUOrdinalSelector")
def first_device(b: Builder) -> Tensor:
    return b.zeros([1], I32)


@lowers("CrossReplicaSum", "XlaAllReduce", "AllToAll")
def lone_collective(b: Builder, x: Tensor, groups: Tensor, *, op: Op) -> Tensor:
    """A collective with only one replica. Those inside a replicated computation have been expanded already."""
    if np.size(b.static(groups)) > 1:
        raise UnsupportedError(
            f"{op.kind} needs the other replicas.", "Keep the whole replicated computation when cutting the model."
        )
    return x


def _grid(rank: int, count: int, partition_dim: int, partition_dims: Sequence[int]) -> Sequence[int]:
    return partition_dims or [count if axis == partition_dim else 1 for axis in range(rank)]


@lowers("TPUPartitionedInput", "TPUPartitionedInputV2")
def assemble(b: Builder, parts: list[Tensor], *, partition_dim: int = -1, partition_dims: Any = ()) -> Tensor:
    grid = _grid(parts[0].rank, len(parts), partition_dim, partition_dims)
    parts = parts * (math.prod(grid) // len(parts) or 1)  # A packed input stands for all the parts.
    for axis, count in reversed(list(enumerate(grid))):
        parts = [core.concat(parts[at : at + count], axis) for at in range(0, len(parts), count)]
    return parts[0]


@lowers("TPUPartitionedOutput", "TPUPartitionedOutputV2")
def scatter(
    b: Builder, x: Tensor, *, num_splits: int, partition_dim: int = -1, partition_dims: Any = ()
) -> list[Tensor]:
    grid = _grid(x.rank, num_splits, partition_dim, partition_dims)
    cuts = [
        [slice(size // count * part, size // count * (part + 1)) for part in range(count)]
        for size, count in zip(x.shape, grid, strict=True)
    ]
    return [x[window] for window in itertools.product(*cuts)] * (num_splits // math.prod(grid))
