"""The host's side of the calls that a compiled loop or branch makes back to it."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tfkiln.backends.reference.interpreter import Interpreter, Kernel
from tfkiln.ir import Array, Op, Value
from tfkiln.passes.partition.host_calls import HostCall, is_plain


class _Callee:
    def __init__(self, call: HostCall, host_kernel: Callable[[Op], Kernel]) -> None:
        self.call, self.run = call, Interpreter(call.function, host_kernel)
        self.taken, self.given = list(filter(is_plain, call.operands)), list(filter(is_plain, call.results))
        self.layouts = [(value.type.dtype.numpy, len(value.type.shape)) for value in self.taken]


@dataclass
class _Session:
    """One run of a loop or a branch, so threads share nothing. Results stay in `arrays`, where C reads them."""

    callees: Sequence[_Callee]
    arrays: dict[Value, Array]

    def answer(self, number: int, operands: Sequence[Array]) -> list[Array]:
        callee, arrays = self.callees[number], self.arrays
        arrays.update(zip(callee.taken, operands, strict=True))
        arrays.update(zip(callee.call.results, callee.run(*map(arrays.__getitem__, callee.call.operands)), strict=True))
        return [arrays[result] for result in callee.given]

    def __call__(self, number: int, table: int) -> None:
        """Answers C. `table` points to the address and the sizes of each operand, and room for those of each result."""
        words, operands, at = ctypes.cast(table, ctypes.POINTER(ctypes.c_int64)), [], 0
        for dtype, rank in self.callees[number].layouts:
            address, *shape = words[at : (at := at + 1 + rank)]
            operands.append(np.ndarray(shape, dtype, ctypes.string_at(address, math.prod(shape) * dtype.itemsize)))
        described = [word for array in self.answer(number, operands) for word in (array.ctypes.data, *array.shape)]
        for place, word in enumerate(described, at):
            words[place] = word


class _Address(np.ndarray[Any, Any]):
    """Keeps alive the session that it points to."""

    session: _Session


class Callbacks:
    """The sessions that are under way, by address. C calls the object there; other back ends hand it to `answering`."""

    def __init__(self) -> None:
        self._sessions: WeakValueDictionary[int, _Session] = WeakValueDictionary()

    def opening(self, op: Op, host_kernel: Callable[[Op], Kernel]) -> Kernel:
        """The kernel of a `CALLBACK` op."""
        callees = [_Callee(call, host_kernel) for call in op.attrs["calls"]]
        return partial(self._open, callees, op.attrs["captured"])

    def answering(self, op: Op) -> Kernel:
        """The kernel of a `HOST_CALL` op."""
        number = op.attrs["number"]
        return lambda address, *operands: self._sessions[int(address)].answer(number, operands)

    def _open(self, callees: Sequence[_Callee], captured: Sequence[Value], *arrays: Array) -> list[Array]:
        session = _Session(callees, dict(zip(captured, arrays, strict=True)))
        address = np.array(id(session), np.int64).view(_Address)
        address.session = self._sessions[id(session)] = session
        return [address]
