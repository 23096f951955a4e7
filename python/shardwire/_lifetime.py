"""Closing: by hand, by `with`, and at exit while the interpreter can still run callbacks."""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from typing import Protocol, TypeVar

from shardwire import _native
from shardwire._events import EventThread, deliver_events

_Self = TypeVar("_Self")


class _NativeObject(Protocol):
    def close(self) -> None: ...


class Closeable:
    _engine: _NativeObject

    def close(self) -> None:
        """Cancels the calls in progress and lets go of everything. Closing twice is harmless."""
        self._engine.close()
        self._let_go()
        for reference in _dependents.pop(self, set()).copy():
            if (dependent := reference()) is not None:
                dependent._let_go()
        _native.release_dropped()

    def _let_go(self) -> None:
        """Drops what Python holds for an object that has closed."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_dependents: weakref.WeakKeyDictionary[Closeable, set[weakref.ref[Closeable]]] = (
    weakref.WeakKeyDictionary()
)


def close_with(owner: Closeable, dependent: Closeable) -> None:
    """The engine closes its half of `dependent` by itself, but cannot let go of Python's."""
    references = _dependents.setdefault(owner, set())
    references.add(weakref.ref(dependent, references.discard))


class _Process:
    def __init__(self) -> None:
        self.exiting = False
        self._lock = threading.Lock()
        self._events: EventThread | None = None
        self._open: weakref.WeakKeyDictionary[Closeable, None] = weakref.WeakKeyDictionary()

    def close_at_exit(self, resource: Closeable) -> None:
        with self._lock:
            self._open[resource] = None
            if self._events is None and not self.exiting:
                self._events = EventThread()

    def shut_down(self) -> None:
        with self._lock:
            self.exiting = True
            resources = list(self._open)
        for resource in reversed(resources):
            resource.close()
        if self._events is not None:
            self._events.stop()
        # The last messages, and all of them if no object could be made.
        deliver_events()


_process = _Process()


def close_at_exit(resource: Closeable) -> None:
    """For registries, volumes, clients and endpoints. Closing those ends all other calls."""
    _process.close_at_exit(resource)


def is_exiting() -> bool:
    return _process.exiting


def _forget_parent() -> None:
    global _process
    _process = _Process()


os.register_at_fork(after_in_child=_forget_parent)
atexit.register(lambda: _process.shut_down())
