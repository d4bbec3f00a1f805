"""A lock that a forked child never finds held by a thread that it does not have."""

import itertools
import os
import threading
import weakref


class ForkSafeLock:
    """Use it with `with`. A fork waits until it is free, so the child gets what it guards whole.

    A fork takes the newest lock first. So a thread that holds one may take an older one, as a
    model does the code loader's, but never a newer one.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # re-entrant, because the holder itself may fork
        _LIVING[next(_BIRTHS)] = self

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *problem: object) -> None:
        self._lock.release()


_BIRTHS = itertools.count()
_LIVING: weakref.WeakValueDictionary[int, ForkSafeLock] = weakref.WeakValueDictionary()
_taken: dict[int, list[ForkSafeLock]] = {}  # by each thread that is about to fork


def _newest_first() -> list[ForkSafeLock]:
    return [lock for reference in _LIVING.valuerefs()[::-1] if (lock := reference())]


def _take_all() -> None:
    taken = _taken[threading.get_ident()] = []
    for lock in _newest_first():
        lock._lock.acquire()
        taken.append(lock)


def _release_all() -> None:
    for lock in _taken.pop(threading.get_ident()):
        lock._lock.release()


def _release_in_child() -> None:
    for late in set(_newest_first()) - set(_taken[threading.get_ident()]):
        late._lock = threading.RLock()  # another thread made it while the fork waited
    _release_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_take_all, after_in_parent=_release_all, after_in_child=_release_in_child
    )
