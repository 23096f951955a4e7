"""Closes objects on `close()`, after `with`, or at exit while Python can still run callbacks."""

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
    """The object of the C++ engine that this one wraps."""

    def close(self) -> None:
        """Cancels the calls in progress and releases everything. Closing twice is harmless."""
        self._engine.close()
        self._drop_references()
        for reference in _dependents.pop(self, set()).copy():
            if (dependent := reference()) is not None:
                dependent._drop_references()
        _native.release_dropped()

    def _drop_references(self) -> None:
        """Called after closing, to drop references that would keep tensors alive."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_dependents: weakref.WeakKeyDictionary[Closeable, set[weakref.ref[Closeable]]] = (
    weakref.WeakKeyDictionary()
)


def close_with(owner: Closeable, dependent: Closeable) -> None:
    """Makes `dependent` drop its references when `owner` closes. The engine closes the rest."""
    references = _dependents.setdefault(owner, set())
    references.add(weakref.ref(dependent, references.discard))


class _Process:
    """The objects to close at exit, and the event thread. A forked child starts with none."""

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
        # Logs what is left, which is everything if the event thread never started.
        deliver_events()


_process = _Process()


def close_at_exit(resource: Closeable) -> None:
    """Only registries, volumes, clients and endpoints need this: they close what they made."""
    _process.close_at_exit(resource)


def is_exiting() -> bool:
    return _process.exiting


def _forget_parent() -> None:
    global _process
    _process = _Process()


os.register_at_fork(after_in_child=_forget_parent)
atexit.register(lambda: _process.shut_down())
