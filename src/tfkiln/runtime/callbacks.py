"""The host's side of the calls that a compiled loop or branch makes back to it."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tfkiln.backends.reference.interpreter import Interpreter, Kernel
from tfkiln.errors import Error
from tfkiln.ir import Array, Op, Value
from tfkiln.passes.partition.host_calls import HostCall, is_plain

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))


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
    messages: list[Any] = field(default_factory=list)

    def answer(self, number: int, operands: Sequence[Array]) -> list[Array]:
        callee, arrays = self.callees[number], self.arrays
        arrays.update(zip(callee.taken, operands, strict=True))
        arrays.update(zip(callee.call.results, callee.run(*map(arrays.__getitem__, callee.call.operands)), strict=True))
        return [arrays[result] for result in callee.given]

    def answer_c(self, number: int, words: Any) -> int | None:
        """`words` has the address and the sizes of each operand, then room for those of each result."""
        try:
            operands, at = [], 0
            for dtype, rank in self.callees[number].layouts:
                address, *shape = words[at : (at := at + 1 + rank)]
                operands.append(np.ndarray(shape, dtype, ctypes.string_at(address, math.prod(shape) * dtype.itemsize)))
            described = [word for array in self.answer(number, operands) for word in (array.ctypes.data, *array.shape)]
            for place, word in enumerate(described, at):
                words[place] = word
        except BaseException as error:  # It cannot pass through C, which fails with this message instead.
            text = str(error) if isinstance(error, Error) else repr(error)
            self.messages.append(ctypes.create_string_buffer(text.encode(errors="replace")))
            return ctypes.addressof(self.messages[-1])
        return None


class _Address(np.ndarray[Any, Any]):
    """Keeps alive the code that it points to, and with that the session."""

    code: object


class Callbacks:
    """The sessions that are under way, by address. C calls the address; other back ends hand it to `answering`."""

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
        code = _SIGNATURE(session.answer_c)
        address = np.array(ctypes.c_int64.from_buffer(code).value).view(_Address)
        address.code, self._sessions[int(address)] = code, session
        return [address]
