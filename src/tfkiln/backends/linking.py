"""Joins a function's compiled clusters and its host ops into one call."""

from collections.abc import Callable

import numpy as np

from tfkiln.backends.reference.interpreter import Interpreter
from tfkiln.backends.target import Call, HostKernels
from tfkiln.ir import Function, Op
from tfkiln.passes.partition import CLUSTER, Partition


def link(function: Function, found: Partition, compile_cluster: Callable[[Function], Call], host: HostKernels) -> Call:
    """`found` is the partition of `function`. The reference interpreter runs what lies between the clusters."""
    if found.clusters == [function]:
        return compile_cluster(function)

    def kernel(op: Op) -> Call:
        if op.name != CLUSTER:
            return host(op)
        call = compile_cluster(op.attrs["function"])
        return lambda *operands: call(*[np.asarray(operand, order="C") for operand in operands])

    return Interpreter(function, kernel)
