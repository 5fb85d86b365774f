"""The calls that compiled loops and branches make to the host.

A call of a function may be repeated: with longer buffers, or in the interpreter to explain a failure. That must not
change a table twice, or let a loop see what a later loop has written. So if the function writes at all, a repeat is
given the answers that the first attempt got.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from tfkiln.backends.reference.interpreter import Kernel
from tfkiln.errors import Error
from tfkiln.ir import Array, Function, Op
from tfkiln.passes.partition.host_calls import HOST_CALL


class _Journal:
    def __init__(self) -> None:
        self.answers: list[Sequence[Array] | Error] = []
        self.to_repeat: deque[Sequence[Array] | Error] = deque()

    def answer(self, ask: Kernel, *operands: Array) -> Sequence[Array]:
        if not self.to_repeat:
            try:
                self.answers.append(ask(*operands))
            except Error as error:
                self.answers.append(error)
        answer = self.to_repeat.popleft() if self.to_repeat else self.answers[-1]
        if isinstance(answer, Error):
            raise answer
        return answer


class HostCalls:
    """The host calls of one function. `host_kernel` gives the kernel of a `HOST_CALL` op."""

    def __init__(self, function: Function, host_kernel: Callable[[Op], Kernel]) -> None:
        self._host_kernel = host_kernel
        calls = [op for op in function.walk() if op.name == HOST_CALL]
        writes = any(op.attrs["writes"] for op in calls)
        self.journalled = {op.operands[0].index for op in calls if writes}
        """The arguments that are the addresses of calls whose answers are kept."""
        self._journals: dict[int, _Journal] = {}

    @contextmanager
    def recorded(self, arguments: Sequence[Array]) -> Iterator[None]:
        """Encloses all the attempts at one call of the function."""
        addresses = [int(arguments[index]) for index in self.journalled]
        self._journals.update({address: _Journal() for address in addresses})
        try:
            yield
        finally:
            for address in addresses:
                del self._journals[address]

    def rewind(self, arguments: Sequence[Array]) -> None:
        for index in self.journalled:
            journal = self._journals[int(arguments[index])]
            journal.to_repeat = deque(journal.answers)

    def kernel(self, op: Op) -> Kernel:
        ask = self._host_kernel(op)
        if not self.journalled:
            return ask
        return lambda *operands: self._journals[int(operands[0])].answer(ask, *operands)

    def callback(self, op: Op) -> Kernel:
        """What XLA calls for an op that has the status as its last operand and its last result."""
        kernel, types = self.kernel(op), [result.type for result in op.results[:-1]]
        shapes: list[Any] = [type.shape for type in types]
        dtypes, failed = [type.dtype.numpy for type in types], np.array(op.attrs["code"], np.int32)

        def call(*operands: Array) -> tuple[Array, ...]:
            *arrays, status = map(np.array, operands)  # The memory is XLA's, and is valid only during the callback.
            if not status:
                with suppress(Error):
                    results = kernel(*arrays)
                    if [result.shape for result in results] == shapes:
                        return (*results, status)
            return (*map(np.zeros, shapes, dtypes), status if status else failed)

        return call
