"""Runs calls off the event loop, within the limits on waiting and on time."""

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from tfkiln.cancellation import Cancellation, CancelledError
from tfkiln.serving.batching import Batcher
from tfkiln.serving.config import Batching, Limits
from tfkiln.serving.messages import Code, RequestError
from tfkiln.serving.servable import Arrays, Endpoint

_T = TypeVar("_T")

_QUICK_SECONDS = 200e-6
"""A call that is expected to take less runs on the event loop, since handing it to a thread would cost as much."""
_QUICK_BYTES = 1 << 14
_PATIENCE_SECONDS = 5e-3


class Scheduler:
    def __init__(self, limits: Limits, batching: Batching | None) -> None:
        self.limits, self.pending = limits, 0
        self._threads = ThreadPoolExecutor((os.cpu_count() or 1) + 4, "tfkiln-request")
        self._batcher = Batcher(batching, self._in_thread) if batching else None

    async def call(self, endpoint: Endpoint, feed: Arrays, seconds: float | None = None) -> Arrays:
        """`seconds` is the client's own deadline. If the client goes away, its call is stopped."""
        if endpoint.seconds < _QUICK_SECONDS and endpoint.is_repeatable and _bytes(feed) <= _QUICK_BYTES:
            with suppress(CancelledError), Cancellation(_PATIENCE_SECONDS).applied():
                return _timed(endpoint, feed)
        if self.pending >= self.limits.queued_requests:
            raise RequestError(
                Code.UNAVAILABLE, f"{self.pending} requests are waiting. Try again, or raise --max_queued_requests."
            )
        seconds = self.limits.seconds if seconds is None else min(seconds, self.limits.seconds)
        self.pending += 1
        try:
            async with asyncio.timeout(seconds):
                if self._batcher and self._batcher.takes(endpoint, feed):
                    return await self._batcher.call(endpoint, feed)
                return await self._in_thread(lambda: _timed(endpoint, feed))
        except (TimeoutError, CancelledError):
            raise RequestError(
                Code.DEADLINE_EXCEEDED,
                f"the request was stopped after {seconds:g} s. Send less, or raise --rest_api_timeout_in_ms.",
            ) from None
        finally:
            self.pending -= 1

    async def _in_thread(self, work: Callable[[], _T]) -> _T:
        cancellation = Cancellation(self.limits.seconds)

        def run() -> _T:
            with cancellation.applied():
                return work()

        try:
            return await asyncio.wrap_future(self._threads.submit(run))
        finally:
            cancellation.cancel()


def _bytes(feed: Arrays) -> int:
    return sum([array.nbytes for array in feed.values()])


def _timed(endpoint: Endpoint, feed: Arrays) -> Arrays:
    """A slow call counts at once, and is forgotten gradually."""
    start = time.thread_time()
    try:
        return endpoint.call(feed)
    finally:
        endpoint.seconds = max(time.thread_time() - start, endpoint.seconds / 2)
