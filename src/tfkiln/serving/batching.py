"""Joins concurrent requests into one call, where the compiler has proved that rows do not affect each other."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tfkiln.errors import Error
from tfkiln.serving.config import Batching
from tfkiln.serving.messages import Code, RequestError
from tfkiln.serving.servable import Arrays, Endpoint


@dataclass
class _Batch:
    endpoint: Endpoint
    feeds: list[Arrays] = field(default_factory=list)
    rows: int = 0
    is_full: asyncio.Event = field(default_factory=asyncio.Event)
    results: "asyncio.Task[list[Arrays] | None]" = field(init=False)


class Batcher:
    def __init__(self, parameters: Batching, in_thread: Callable[[Callable[[], Any]], Awaitable[Any]]) -> None:
        self._parameters, self._in_thread = parameters, in_thread
        self._open: dict[Hashable, _Batch] = {}
        self._waiting = Counter[Hashable]()
        self._threads = asyncio.Semaphore(parameters.num_batch_threads)

    def takes(self, endpoint: Endpoint, feed: Arrays) -> bool:
        if not endpoint.batched or not endpoint.batched <= feed.keys():
            return False
        firsts = {feed[name].shape[:1] for name in endpoint.batched}
        has_ranks = all(feed[name].ndim == len(endpoint.inputs[name].shape) for name in endpoint.batched)
        return has_ranks and len(firsts) == 1 and 0 < _rows(endpoint, feed) < self._parameters.max_batch_size

    async def call(self, endpoint: Endpoint, feed: Arrays) -> Arrays:
        """If the batch fails, each of its requests runs alone, so that only a bad one fails."""
        key, rows = _kind(endpoint, feed), _rows(endpoint, feed)
        batch = self._open.get(key)
        if batch and batch.rows + rows > self._parameters.max_batch_size:
            batch.is_full.set()
            batch = None
        batch = batch or self._begin(key, endpoint)
        place = len(batch.feeds)
        batch.feeds.append(feed)
        batch.rows += rows
        if batch.rows == self._parameters.max_batch_size:
            batch.is_full.set()
        results = await asyncio.shield(batch.results)
        outputs: Arrays = results[place] if results else await self._in_thread(partial(endpoint.call, feed))
        return outputs

    def _begin(self, key: Hashable, endpoint: Endpoint) -> _Batch:
        if self._waiting[key] >= self._parameters.max_enqueued_batches:
            raise RequestError(
                Code.UNAVAILABLE, "the queue of batches is full. Try again, or raise max_enqueued_batches."
            )
        self._waiting[key] += 1
        batch = self._open[key] = _Batch(endpoint)
        batch.results = asyncio.create_task(self._run(key, batch))
        return batch

    async def _run(self, key: Hashable, batch: _Batch) -> list[Arrays] | None:
        """A batch takes more requests for as long as it waits, for its timeout or for a thread."""
        with suppress(TimeoutError):
            await asyncio.wait_for(batch.is_full.wait(), self._parameters.batch_timeout_micros / 1e6)
        async with self._threads:
            self._waiting -= Counter([key])
            if self._open.get(key) is batch:
                del self._open[key]
            with suppress(Error, MemoryError):
                results: list[Arrays] = await self._in_thread(partial(_together, batch.endpoint, batch.feeds))
                return results
        return None


def _rows(endpoint: Endpoint, feed: Arrays) -> int:
    return len(feed[min(endpoint.batched)])


def _kind(endpoint: Endpoint, feed: Arrays) -> Hashable:
    """Requests share a batch only if they differ in nothing but their rows. Nothing is padded."""

    def shared(name: str) -> Hashable:
        array = feed[name]
        if name in endpoint.batched:
            return array.shape[1:]
        return array.shape, tuple(array.flat) if array.dtype == object else array.tobytes()

    return endpoint, *((name, shared(name)) for name in sorted(feed))


def _together(endpoint: Endpoint, feeds: Sequence[Arrays]) -> list[Arrays]:
    joined = {name: np.concatenate([feed[name] for feed in feeds]) for name in endpoint.batched}
    ends = np.cumsum([_rows(endpoint, feed) for feed in feeds[:-1]], dtype=int)
    parts = {name: np.split(array, ends) for name, array in endpoint.call({**feeds[0], **joined}).items()}
    return [{name: pieces[place] for name, pieces in parts.items()} for place in range(len(feeds))]
