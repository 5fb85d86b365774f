"""Lets Ctrl-C and deadlines stop a loop in XLA, which has no means of its own to cancel a computation.

Each loop that may run for long checks a flag, in memory that XLA shares with the host. The call runs on another thread,
so that the caller is free to notice the interruption and set the flag.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

import numpy as np

from tfkiln import cancellation, core
from tfkiln.analysis.loops import counted_loop
from tfkiln.backends.target import Call
from tfkiln.core import Builder
from tfkiln.ir import Array, Function, Op, Role, TensorType
from tfkiln.ir.dtypes import I32
from tfkiln.passes.loops import carried_values

_FEW_ITERATIONS = 10_000
_SECONDS_BETWEEN_CHECKS = 0.02
_FLAG_WORDS = 16
_ALIGNMENT = 64  # XLA copies an array that is aligned less.


def add_stop_flag(function: Function, place: int) -> bool:
    """If a loop may run for long, the function takes the flag as argument number `place`. Says whether it does."""
    loops = [op for op in function.walk() if op.role is Role.LOOP and not _is_short(op)]
    if not loops:
        return False
    flag = function.body.add_argument(TensorType(I32, (_FLAG_WORDS,)))
    others = function.body.arguments[:-1]
    function.body.arguments = [*others[:place], flag, *others[place:]]
    for loop in loops:
        _, counter, _ = carried_values.carry(loop, Builder(function, before=loop).constant(0, I32).value)
        b = Builder(function, before=loop.blocks[1].terminator)
        # Each iteration reads another word than the last, or XLA would move the reading out of the loop.
        word = (b.wrap(counter) + 1) & (_FLAG_WORDS - 1)
        b.check(core.equal(core.dynamic_slice(b.wrap(flag), [word], [1])[0], 0), "the call was cancelled")
        carried_values.set_yielded(loop, counter.index, word.value)
    return True


def _is_short(loop: Op) -> bool:
    """Whether its body is known to run only a few times in all, counting the loops around it."""
    iterations, op = 1, loop
    while True:
        if op.role is Role.LOOP:
            counted = counted_loop(op)
            counts = [limit - counted.start for limit in counted.known_limits] if counted else []
            iterations *= min((count for count in counts if isinstance(count, int)), default=_FEW_ITERATIONS + 1)
        if op.block.op is None:
            return iterations <= _FEW_ITERATIONS
        op = op.block.op


def stoppable(call: Call, share: Callable[[Array], Any]) -> Call:
    """`call` takes the flag after its other arguments. `share` gives XLA an array without copying it."""

    def stoppable_call(*arrays: Array) -> Sequence[Array]:
        room = np.zeros(_FLAG_WORDS + _ALIGNMENT // 4, np.int32)
        flag, outcome = room[-room.ctypes.data % _ALIGNMENT // 4 :][:_FLAG_WORDS], Future[Sequence[Array]]()

        def work() -> None:
            try:
                outcome.set_result(call(*arrays, share(flag)))
            except BaseException as error:
                outcome.set_exception(error)

        worker = threading.Thread(target=work, daemon=True)
        try:
            worker.start()
            while not wait([outcome], _SECONDS_BETWEEN_CHECKS).done:
                cancellation.check()
        except BaseException:
            flag.fill(1)
            if worker.is_alive():
                worker.join()
            raise
        return outcome.result()

    return stoppable_call
