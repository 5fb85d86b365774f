"""Cuts a core function into the clusters that a back end compiles, and the rest, which the host interprets."""

from tfkiln.passes.partition.extraction import partition_around_host_calls
from tfkiln.passes.partition.outlining import CLUSTER, Partition, partition
from tfkiln.passes.partition.placement import Capabilities

__all__ = ["CLUSTER", "Capabilities", "Partition", "partition", "partition_around_host_calls"]
