"""Compiles a core function for this process, with XLA for its clusters."""

from tfkiln.backends.linking import link
from tfkiln.backends.reference.target import Reference
from tfkiln.backends.target import Call, Executable, HostKernels
from tfkiln.backends.xla.client import Devices, was_lost_in_a_fork
from tfkiln.backends.xla.clusters import partition_at_open_sizes, partition_for_xla
from tfkiln.backends.xla.executable import XlaFunction
from tfkiln.ir import Function


def compile_function(function: Function, host: HostKernels, replicas: int) -> Executable:
    if was_lost_in_a_fork():
        return Reference().compile(function, host)
    devices = Devices(replicas)

    def compile_cluster(cluster: Function) -> Call:
        return XlaFunction(cluster, devices, split, host)

    def split(cluster: Function) -> Call:
        return link(cluster, partition_at_open_sizes(cluster), compile_cluster, host)

    found = partition_for_xla(function, devices.can_call_host)
    return Executable(link(function, found, compile_cluster, host), found.host_ops)
