"""Stops calls that are under way, from another thread or at a deadline.

Every back end calls `check` while a call goes on for long. On the main thread that also lets Python run its signal
handlers, which is how Ctrl-C reaches a loop in native code.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tfkiln.errors import Error


class CancelledError(Error):
    """A call was stopped before it finished. It has changed no variable."""


class Cancellation:
    """A flag that any thread may set. It sets itself after `seconds`."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._deadline = time.monotonic() + seconds

    def cancel(self) -> None:
        self._deadline = -math.inf

    @property
    def is_cancelled(self) -> bool:
        return time.monotonic() >= self._deadline

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Calls that this thread makes inside the block raise `CancelledError` soon after the flag is set."""
        token = _applied.set((*_applied.get(), self))
        try:
            yield
        finally:
            _applied.reset(token)


_applied: ContextVar[tuple[Cancellation, ...]] = ContextVar("cancellations", default=())


def check() -> None:
    for cancellation in _applied.get():
        if cancellation.is_cancelled:
            raise CancelledError("the call was cancelled, or passed its deadline.")
