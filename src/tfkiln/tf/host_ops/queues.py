"""Queues. Where TensorFlow would wait for another thread, these raise, because a call must not hang."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfkiln.core import Tensor
from tfkiln.errors import InvalidError
from tfkiln.ir import OPEN, Array, DType, Op, PartialShape, Shape
from tfkiln.locks import new_lock
from tfkiln.tf.host_ops.arrays import held, padded_stack, unstacked, zeros
from tfkiln.tf.host_ops.environment import Environment
from tfkiln.tf.host_ops.registry import host_op, scalar
from tfkiln.tf.host_ops.shuffling import seeded_words


class Queue:
    def __init__(self, kind: str, shapes: Sequence[PartialShape], capacity: int, words: Iterator[int]) -> None:
        """`words` are the random numbers of a queue that shuffles."""
        self.kind, self.capacity, self._words = kind, capacity, words
        self.sizes = [[size if isinstance(size, int) else -1 for size in shape.dims or ()] for shape in shapes]
        self.items: list[Sequence[Array]] = []
        self.is_closed = False
        self._lock = new_lock()

    def put(self, items: Sequence[Sequence[Array]]) -> None:
        for item in items:
            for part, sizes in zip(item, self.sizes, strict=False):
                if len(sizes) != part.ndim or any(a not in (-1, b) for a, b in zip(sizes, part.shape, strict=True)):
                    raise InvalidError(f"the queue takes shape {sizes}, not {list(part.shape)}")
        with self._lock:
            if self.is_closed or 0 <= self.capacity < len(self.items) + len(items):
                raise InvalidError(f"the queue is {'closed' if self.is_closed else 'full'}")
            for item in items:
                self.items.insert(self._place(item), item)

    def _place(self, item: Sequence[Array]) -> int:
        if self.kind == "PriorityQueueV2":
            return bisect.bisect(self.items, int(item[0]), key=lambda other: int(other[0]))
        return len(self.items)

    def _pick(self) -> Sequence[Array]:
        index = next(self._words) % len(self.items)
        self.items[index], self.items[-1] = self.items[-1], self.items[index]
        return self.items.pop()

    def take(self, count: int, may_be_fewer: bool = False) -> list[Sequence[Array]]:
        with self._lock:
            if count < 0 or (len(self.items) < count and not (may_be_fewer and self.is_closed and self.items)):
                raise InvalidError(f"cannot take {count} elements from a queue of {len(self.items)}. Fill it first")
            if self.kind == "RandomShuffleQueueV2":
                return [self._pick() for _ in range(min(count, len(self.items)))]
            taken, self.items[:count] = self.items[:count], []
            return taken


def _component_shapes(op: Op) -> tuple[PartialShape, ...]:
    shapes: tuple[PartialShape, ...] = op.attrs.get("shapes", ())
    return (PartialShape(()), *shapes) if shapes and op.kind == "PriorityQueueV2" else shapes


@host_op("FIFOQueueV2", "PaddingFIFOQueueV2", "PriorityQueueV2", "RandomShuffleQueueV2", shapes=scalar)
def queue(*, capacity: int, op: Op, host: Environment, seed: int = 0, seed2: int = 0) -> Queue:
    return host.resource(op, lambda: Queue(op.kind, _component_shapes(op), capacity, seeded_words(seed, seed2)))


@host_op("QueueEnqueueV2", shapes=scalar)
def enqueue(handle: Array, parts: Sequence[Array]) -> None:
    handle.item().put([list(map(held, parts))])


@host_op("QueueEnqueueManyV2", shapes=scalar)
def enqueue_many(handle: Array, parts: Sequence[Array]) -> None:
    handle.item().put(list(zip(*(unstacked(held(part)) for part in parts), strict=True)))


def _dequeued_shapes(handle: Tensor, count: Tensor | None = None) -> list[Shape] | None:
    shapes = _component_shapes(handle.value.op) if handle.value.op else ()
    return [((OPEN,) if count else ()) + (shape.dims or ()) for shape in shapes] or None


@host_op("QueueDequeueV2", shapes=_dequeued_shapes)
def dequeue(handle: Array) -> Any:
    return handle.item().take(1)[0]


@host_op("QueueDequeueManyV2", "QueueDequeueUpToV2", shapes=_dequeued_shapes)
def dequeue_many(handle: Array, count: Array, *, component_types: Sequence[DType], op: Op) -> list[Array]:
    source: Queue = handle.item()
    if not source.sizes:
        raise InvalidError("a queue must declare its shapes to be read in batches")
    items, dtypes = source.take(int(count), "UpTo" in op.kind), [dtype.numpy for dtype in component_types]
    if not items:
        return [zeros([0, *np.maximum(sizes, 0)], dtype) for sizes, dtype in zip(source.sizes, dtypes, strict=True)]
    columns = zip(zip(*items, strict=True), source.sizes, dtypes, strict=True)
    return [padded_stack(parts, sizes, zeros((), dtype)) for parts, sizes, dtype in columns]


@host_op("QueueSizeV2", shapes=scalar)
def size(handle: Array) -> int:
    return len(handle.item().items)


@host_op("QueueCloseV2", shapes=scalar)
def close(handle: Array) -> None:
    handle.item().is_closed = True


@host_op("QueueIsClosedV2", shapes=scalar)
def is_closed(handle: Array) -> Any:
    return handle.item().is_closed
