"""Cuts a core function into the clusters that a back end compiles, and the rest, which the host interprets."""

from tfkiln.runtime.partition.extraction import partition_around_host_calls
from tfkiln.runtime.partition.outlining import CLUSTER, Partition, partition
from tfkiln.runtime.partition.placement import Target

__all__ = ["CLUSTER", "Partition", "Target", "partition", "partition_around_host_calls"]
