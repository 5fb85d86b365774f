"""Decodes a batch of images on all cores.

TensorFlow's decoders take one image, so a model decodes a batch in a loop. While such a loop works on one image, other
threads decode those that follow it. Decoding has no effect, so an image that the loop never reaches costs only time,
and a damaged one fails the call only when the loop gets to it.
"""

import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

from tfkiln.backends.processor import usable_cpus
from tfkiln.backends.reference.interpreter import Kernel
from tfkiln.ir import Array, Function, Op, OpSpec, Role
from tfkiln.ir.specs import register_spec
from tfkiln.locks import new_lock

DECODE_AHEAD = "tf._DecodeAhead"
"""(batch, index): what the op in the attribute `decoder` gives for that element of a vector of strings."""
register_spec(DECODE_AHEAD, OpSpec(pure=True))

_DECODERS = ("tf.DecodeImage", "tf.DecodeJpeg", "tf.DecodePng", "tf.DecodeBmp", "tf.DecodeGif", "tf.DecodeWebP")
_CALLS_AT_ONCE = 4
_WORTH_A_THREAD = 8192
"""Bytes. A smaller file is decoded in less time than it takes to hand it over."""


def decode_ahead(function: Function, threads: int | None) -> None:
    """Finds each decoder whose operand is one element of a vector that its loop does not change."""
    threads = threads or usable_cpus()
    for op in function.walk() if threads > 1 else ():
        reshape = op.operands[0].producer("core.reshape") if op.name in _DECODERS else None
        pick = reshape.operands[0].producer("core.dynamic_slice") if reshape else None
        if (
            pick is None
            or pick.result.type.shape != (1,)
            or pick.block.op is None
            or pick.block.op.role is not Role.LOOP
        ):
            continue
        if pick.operands[0].block is not pick.block:
            decoder = Op(op.name, (), [op.result.type], op.attrs, location=op.location)
            op.name, op.attrs = DECODE_AHEAD, {"decoder": decoder, "ahead": 2 * threads}
            op.set_operands(pick.operands)


@cache
def _workers(_process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads, so it gets a pool of its own."""
    return ThreadPoolExecutor(usable_cpus(), "tfkiln-decoder")


class DecoderAhead:
    """The kernel of a `DECODE_AHEAD` op. Calls that overlap may share it."""

    def __init__(self, decode: Kernel, ahead: int) -> None:
        self._decode, self._ahead, self._lock = decode, ahead, new_lock()
        self._started: dict[tuple[int, int, int], tuple[bytes, Future[Sequence[Array]]]] = {}
        self._last = 0, 0

    def __call__(self, batch: Array, index: Array) -> Sequence[Array]:
        at, process = int(index), os.getpid()
        if not 0 <= at < len(batch):  # A check before this op has failed, on a back end that reports that later.
            return self._decode(batch[:1].reshape(()))
        with self._lock:
            data, future = self._started.pop((process, id(batch), at), (None, None))
            if at == 0 or self._last == (id(batch), at - 1) or data is batch[at]:  # The loop is going in order.
                self._start(batch, range(at + 1, min(at + 1 + self._ahead, len(batch))), process)
            self._last = id(batch), at
        if future is None or data is not batch[at] or future.cancel():
            return self._decode(batch[at, ...])
        return future.result()

    def _start(self, batch: Array, places: range, process: int) -> None:
        for place in places:
            key = process, id(batch), place
            is_started = key in self._started and self._started[key][0] is batch[place]
            if not is_started and len(batch[place]) >= _WORTH_A_THREAD:
                self._started[key] = batch[place], _workers(process).submit(self._decode, batch[place, ...].copy())
        while len(self._started) > _CALLS_AT_ONCE * self._ahead:  # The oldest are from loops that ended early.
            del self._started[next(iter(self._started))]
