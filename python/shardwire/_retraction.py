"""Ends the engine's use of memory before PyTorch steps it or frees it."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from shardwire import _native
from shardwire._errors import Cancelled, InvalidArgument
from shardwire._handle import Handle
from shardwire._parts import Part
from shardwire._tensors.unwrapping import plain_tensor, storage_of, storages_of

_MOVING_METHODS = ("resize_", "_share_fd_cpu_", "_share_filename_cpu_")
"""Those of a storage that free its memory. The last two are behind `share_memory_()`."""


class Watcher:
    """Stands for a share or a subscription, for as long as that has a provider."""

    def __init__(self) -> None:
        self._served: _native.Share | _native.Subscription | None = None
        self._destinations: list[Part] = []
        self._watches_destinations = False
        self._pulls: weakref.WeakSet[Handle[Any]] = weakref.WeakSet()
        self.busy_thread: int | None = None
        """The one inside the provider, and so inside a call that a retract would wait for."""

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self.busy_thread = threading.get_ident()
        try:
            yield
        finally:
            self.busy_thread = None

    def serve(self, native: _native.Share | _native.Subscription) -> None:
        self._served = native
        with _lock:
            _watchers.add(self)
            if sys.modules.get("torch") is not None:
                _watch_optimizers()

    def set_destinations(self, parts: list[Part]) -> None:
        self._destinations, self._watches_destinations = parts, False

    def add_pull(self, pull: Handle[Any]) -> None:
        """It goes on while the caller runs, and is cancelled if that frees a destination."""
        if not self._watches_destinations:
            self._watches_destinations = True
            watch_storages(self._destinations)
        with _lock:
            _watchers.add(self)
            self._pulls.add(pull)

    def _pulls_in_progress(self) -> list[Handle[Any]]:
        with _lock:
            pulls = list(self._pulls)
        return [pull for pull in pulls if not pull.done()]

    def stop_writing(self, storage: Any) -> None:
        pulls = self._pulls_in_progress()
        if pulls and any(storage in storages_of(part.tensor) for part in self._destinations):
            for pull in pulls:
                pull.cancel()

    def may_be_serving(self) -> bool:
        if isinstance(self._served, _native.Share):
            return self._served.version() is not None
        return self._served is not None

    def retract_from(self, extents: list[tuple[int, int]]) -> None:
        # One that closes meanwhile serves nothing.
        with contextlib.suppress(InvalidArgument, Cancelled):
            if self._served is not None and self._served.serves(extents):
                for pull in self._pulls_in_progress():
                    pull.cancel()  # A retract would wait for it.
                self._served.retract()


_lock = threading.Lock()
_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
_steps = 0


def optimizer_steps() -> int:
    """Counts all steps in this process. Fused optimizers leave no other trace."""
    return _steps


def _idle_watchers() -> list[Watcher]:
    with _lock:
        return [watcher for watcher in _watchers if watcher.busy_thread != threading.get_ident()]


def _extent_of(parameter: Any) -> tuple[int, int]:
    plain = plain_tensor(parameter)
    return (0, 0) if storage_of(plain) is None else (plain.data_ptr(), plain.nbytes)


def _before_step(optimizer: Any, *arguments: object) -> None:
    global _steps
    _steps += 1
    if watchers := [watcher for watcher in _idle_watchers() if watcher.may_be_serving()]:
        stepped = (each for group in optimizer.param_groups for each in group["params"])
        extents = [_extent_of(p) for p in stepped if p.requires_grad or p.grad is not None]
        for watcher in watchers:
            watcher.retract_from(extents)


def _move(reference: weakref.ref[Any], method: str, *arguments: Any, **options: Any) -> Any:
    storage = reference()
    assert storage is not None  # The caller has it.
    for watcher in _idle_watchers():
        watcher.stop_writing(storage)
        watcher.retract_from([(storage.data_ptr(), storage.nbytes())])
    return getattr(type(storage), method)(storage, *arguments, **options)


def watch_storages(parts: list[Part]) -> None:
    """Overrides the methods on these objects alone, so that other storages are not affected."""
    for storage in (each for part in parts for each in storages_of(part.tensor)):
        if "resize_" not in storage.__dict__:
            reference = weakref.ref(storage)
            for method in _MOVING_METHODS:
                setattr(storage, method, functools.partial(_move, reference, method))


@functools.cache
def _watch_optimizers() -> None:
    from torch._compile import _disable_dynamo
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    # Unlike torch.compiler.disable, this does not import the compiler now.
    register_optimizer_step_pre_hook(_disable_dynamo(_before_step))


def _forget_parent() -> None:
    global _lock
    _lock = threading.Lock()
    _watchers.clear()


os.register_at_fork(after_in_child=_forget_parent)
