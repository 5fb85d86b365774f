"""Makes a core function callable on a back end."""

import importlib.util
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np

from tfkiln.backends.reference import Interpreter, Kernel
from tfkiln.errors import Error, import_extra
from tfkiln.ir import Function, Op, Role
from tfkiln.ir.dims import provably_different
from tfkiln.runtime.host import Host
from tfkiln.runtime.partition import CLUSTER, Partition, Target, partition, partition_around_host_calls
from tfkiln.runtime.signatures import Call


@dataclass(frozen=True)
class Options:
    threads: int | None = None
    replicas: int = 1


@dataclass(frozen=True)
class Executable:
    """`call` takes C-contiguous arrays of the function's types, writes to none, and gives fresh arrays."""

    call: Call
    host_ops: frozenset[str]


def build(function: Function, backend: str, host: Host, options: Options) -> Executable:
    """Takes `function` over."""
    if backend == "auto":
        backend = best_backend() if options.replicas == 1 else "xla"
    if backend == "native" and options.replicas != 1:
        raise Error('only the xla back end has replicas. Compile with backend="xla".')
    if backend == "reference":
        interpreted = [op for op in function.walk() if op.role not in (Role.CONSTANT, Role.TERMINATOR)]
        return Executable(Interpreter(function, host.kernel), _kinds(interpreted))
    if backend == "native":
        compile_cluster, calls_host = _native_compiler(options), True
    else:
        compile_cluster, calls_host = _xla_compiler(host, options)
    found = plan(function, backend, calls_host)
    return Executable(_link(function, found, compile_cluster, host), _kinds(found.on_host))


def plan(function: Function, backend: str, calls_host: bool = True) -> Partition:
    """Partition `function` as `build` would, and compile nothing."""
    if backend == "native":
        from tfkiln.backends.native.stages import accepts_alone

        target = Target("native", accepts_alone, is_reentrant=True)
    else:
        from tfkiln.backends.xla.prepare import expand_composites

        expand_composites(function)
        target = Target("xla", _may_fit_xla, fixed_shapes=True)
    return (partition_around_host_calls if calls_host else partition)(function, target)


@cache
def best_backend() -> str:
    """What `auto` stands for. Says once how to get a faster one."""
    from tfkiln.backends import native

    if native.find_compiler():
        return "native"
    backend = "xla" if importlib.util.find_spec("jax") else "reference"
    or_jax = "" if backend == "xla" else ", or run: pip install 'tfkiln[xla]'"
    logging.getLogger("tfkiln").warning(f"using the {backend} back end. For more speed, install a C compiler{or_jax}")
    return backend


def _kinds(ops: Iterable[Op]) -> frozenset[str]:
    """An op whose arithmetic is compiled is not listed just because the host compares its operands' sizes."""
    return frozenset(op.location.kind for op in ops if op.name != "core.require") - {""}


def _link(function: Function, found: Partition, compile_cluster: Callable[[Function], Call], host: Host) -> Call:
    if found.clusters == [function]:
        return compile_cluster(function)

    def kernel(op: Op) -> Kernel:
        if op.name != CLUSTER:
            return host.kernel(op)
        call = compile_cluster(op.attrs["function"])
        return lambda *operands: call(*[np.asarray(operand, order="C") for operand in operands])

    return Interpreter(function, kernel)


def _native_compiler(options: Options) -> Callable[[Function], Call]:
    from tfkiln.backends import native

    return lambda function: native.compile_function(function, options.threads)


def _xla_compiler(host: Host, options: Options) -> tuple[Callable[[Function], Call], bool]:
    """Also says whether the devices can call the host."""
    import_extra("jax", "xla")
    from tfkiln.backends.xla.client import Devices
    from tfkiln.backends.xla.executable import XlaFunction

    devices = Devices(options.replicas)

    def compile_cluster(function: Function) -> Call:
        return XlaFunction(function, devices, split, host.kernel)

    def split(function: Function) -> Call:
        found = partition(function, Target("xla", lambda op: not op.binds, fixed_shapes=True))
        return _link(function, found, compile_cluster, host)

    return compile_cluster, devices.can_call_host


def _may_fit_xla(op: Op) -> bool:
    """The sizes that a loop or a branch binds may turn out to be fixed, once those of the arguments are known."""
    if op.role is Role.LOOP:
        turn = zip(op.blocks[1].arguments, op.blocks[1].yielded, strict=True)
        return not any(any(map(provably_different, old.type.shape, new.type.shape)) for old, new in turn)
    if op.kind == "bitcast":
        return not (op.result.type.dtype.is_complex or op.operands[0].type.dtype.is_complex)
    return not op.binds or op.kind in ("if", "grow")
