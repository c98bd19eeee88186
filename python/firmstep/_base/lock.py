"""The lock that makes calls into the core take turns, and makes a fork wait for them."""

import _thread
import os
import weakref

from .errors import InvalidState


class Lock(_thread.RLock):  # type: ignore[misc]  # a wrapper would slow every small step
    """A reentrant lock. A fork waits for it, so that the child never inherits half a step.

    With `parent_only`, it guards memory that a child may share, and the child cannot take it.
    """

    def __new__(cls, *, parent_only: bool = False) -> "Lock":
        return super().__new__(cls)

    def __init__(self, *, parent_only: bool = False) -> None:
        self.parent_only = parent_only
        with _registry_lock:
            _locks.add(self)


class _ParentsLock(Lock):  # type: ignore[misc]
    def __enter__(self, blocking: bool = True, timeout: float = -1) -> bool:
        raise InvalidState(
            "this optimizer's arena is an mmap that may be shared with the parent process; "
            "make a new optimizer after the fork"
        )


_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()
_registry_lock = _thread.RLock()
_held: list[Lock] = []


def _before_fork() -> None:
    _registry_lock.acquire()
    for lock in list(_locks):
        lock.acquire()
        _held.append(lock)


def _after_fork(in_child: bool) -> None:
    while _held:
        lock = _held.pop()
        lock.release()
        if in_child and lock.parent_only:
            lock.__class__ = _ParentsLock  # in place, since many objects refer to it
    _registry_lock.release()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(in_child=False),
    after_in_child=lambda: _after_fork(in_child=True),
)
