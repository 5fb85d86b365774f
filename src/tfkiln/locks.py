"""Locks that let a process fork at any moment.

A forked child has only the thread that forked. A lock that another thread held would stay held for ever, and whatever
that thread was changing would stay half changed. Every lock in tfkiln is therefore made here.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

_SECONDS_A_FORK_WAITS = 60  # After which the lock's holder is presumably waiting for the thread that forks.

_delays_forks: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
_waiting_forks: set[int] = set()
_this_thread = threading.local()


def new_lock(delays_forks: bool = True) -> "threading.RLock":
    """A re-entrant lock that is free in a forked child.

    A fork waits until no other thread holds it. Pass False if what it guards is consistent at every moment.
    """
    lock = threading.RLock()
    _delays_forks[lock] = delays_forks
    return lock


@contextmanager
def forks_held_off(gives_way: bool = False) -> Iterator[None]:
    """For work that takes locks which are not ours, as importing a module does. Threads do not wait for each other.

    Work that no other thread can be waiting for `gives_way` to a waiting fork, which busy threads would else starve.
    """
    is_nested = getattr(_this_thread, "holds_off", False)
    while gives_way and not is_nested and _waiting_forks:
        time.sleep(0.001)
    _this_thread.holds_off = True
    try:
        with new_lock():
            yield
    finally:
        _this_thread.holds_off = is_nested


def _all_locks() -> list[Any]:
    """`keyrefs` copies in one step, so other threads may be making locks meanwhile."""
    return [lock for reference in _delays_forks.keyrefs() if (lock := reference()) is not None]


def _take_all() -> None:
    """Never waits for one lock while holding another, so the order in which others take them does not matter."""
    _waiting_forks.add(threading.get_ident())
    held = _this_thread.held = []
    deadline = time.monotonic() + _SECONDS_A_FORK_WAITS
    while missing := set(filter(_delays_forks.get, _all_locks())).difference(held):
        for lock in missing:
            if not lock.acquire(blocking=False):
                _release_all()
                if not lock.acquire(timeout=max(0, deadline - time.monotonic())):
                    return
            held.append(lock)


def _release_all() -> None:
    while _this_thread.held:
        _this_thread.held.pop().release()


def _resume_in_parent() -> None:
    _waiting_forks.discard(threading.get_ident())
    _release_all()


def _free_in_child() -> None:
    _waiting_forks.clear()
    _release_all()
    for lock in _all_locks():
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_resume_in_parent, after_in_child=_free_in_child)
