"""A core function on XLA: one executable for each set of shapes, all on the same weights."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeAlias

from tfkiln.backends.reference.interpreter import Interpreter, Kernel
from tfkiln.backends.xla import capacities, client
from tfkiln.backends.xla.cancelling import add_stop_flag, stoppable
from tfkiln.backends.xla.cpu_forms import multiplies_batches_in_a_loop
from tfkiln.backends.xla.emitter import function_lines
from tfkiln.backends.xla.host_calls import HostCalls
from tfkiln.backends.xla.prepare import expand_composites, prepare, tidy
from tfkiln.backends.xla.specialise import OutgrownError, specialise
from tfkiln.backends.xla.status import checks_to_status
from tfkiln.errors import InvalidError
from tfkiln.ir import Array, Function, Op, Role, Shape
from tfkiln.ir.cloning import clone_function
from tfkiln.passes.partition.host_calls import HOST_CALL
from tfkiln.tf.emitter import types_of

Call: TypeAlias = Callable[..., Sequence[Array]]

SHAPES_KEPT = 64
_LARGEST_EMBEDDED = 1024
"""Larger constants are arguments, so that XLA need not parse, hash and copy them for each shape."""


class XlaFunction:
    """Modifies `function`.

    If for some shapes a size in it still depends on data, `split` is asked to partition it.
    """

    def __init__(
        self,
        function: Function,
        devices: client.Devices,
        split: Callable[[Function], Call],
        host_kernel: Callable[[Op], Kernel],
    ) -> None:
        expand_composites(function)
        self._source, self._split = function, lru_cache(1)(lambda: split(clone_function(function)))
        self._devices, self._host = devices, HostCalls(function, host_kernel)
        self._interpreter = lru_cache(1)(lambda: Interpreter(clone_function(function), host_kernel))
        self._function = clone_function(function)
        self._weights = [devices.place(array) for array in _constants_to_arguments(self._function)]
        self._capacities = (capacities.FIRST_CAPACITY,) * capacities.plan_capacities(self._function)
        self._executable = lru_cache(SHAPES_KEPT)(self._compile)

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        if client.was_lost_in_a_fork():
            return self._interpreter()(*arrays)
        if not self._host.journalled:
            return self._attempt(arrays)
        with self._host.recorded(arrays):
            return self._attempt(arrays)

    def _attempt(self, arrays: Sequence[Array]) -> Sequence[Array]:
        shapes, rows = tuple([array.shape for array in arrays]), self._capacities
        while True:
            try:
                return self._executable(shapes, rows)(*arrays)
            except OutgrownError as error:
                rows = self._capacities = capacities.enlarged(rows, error.code)
                self._host.rewind(arrays)

    def _compile(self, shapes: tuple[Shape, ...], rows: tuple[int, ...]) -> Call:
        try:
            function = specialise(self._function, [*shapes, *(weight.shape for weight in self._weights)], rows)
        except InvalidError:
            return self._explain
        tidy(function)
        if any(op.binds for op in function.walk()):
            return self._split()
        fed = len(function.arguments) - len(self._weights)
        is_stoppable = self._devices.can_call_host and add_stop_flag(function, fed)
        prepare(function, portable=False, on_cpu=self._devices.are_cpus)
        checks = checks_to_status(function)
        host_calls = [op for op in checks if op.name == HOST_CALL]
        for index, op in enumerate(host_calls):
            op.attrs["callback"] = index
        text, callbacks = "".join(function_lines(function)), list(map(self._host.callback, host_calls))
        arguments, results = types_of(function.arguments), types_of(function.results)
        call: Call = self._devices.compile(
            text, arguments, results, self._weights, callbacks, multiplies_batches_in_a_loop(function)
        )
        if is_stoppable:
            call = stoppable(call, client.shared_with_host)
        return self._with_status(call) if checks else call

    def _with_status(self, call: Call) -> Call:
        def checked(*arrays: Array) -> Sequence[Array]:
            *results, status = call(*arrays)
            if status < 0:
                raise OutgrownError(-int(status))
            return self._explain(*arrays) if status else results

        return checked

    def _explain(self, *arrays: Array) -> Sequence[Array]:
        """Repeat a failed call in the interpreter, whose error can show the values that stayed on the device."""
        self._host.rewind(arrays)
        return Interpreter(clone_function(self._source), self._host.kernel)(*arrays)


def _constants_to_arguments(function: Function) -> list[Array]:
    arrays = []
    for op in function.walk():
        if op.role is Role.CONSTANT and (array := op.attrs["value"]).size > _LARGEST_EMBEDDED and any(array.strides):
            op.replace([function.body.add_argument(op.result.type)])
            arrays.append(array)
    return arrays
