"""Retracts versions and cancels pulls before an optimizer changes their memory or it is freed."""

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


class Watcher:
    """Lets the optimizer and storage hooks below reach one share or subscription."""

    def __init__(self) -> None:
        self._served: _native.Share | _native.Subscription | None = None
        self._destinations: list[Part] = []
        self._watches_destinations = False
        self._pulls: weakref.WeakSet[Handle[Any]] = weakref.WeakSet()
        self.provider_thread: int | None = None
        """The thread that is running the model's code within a publish or a pull, if any."""

    @contextlib.contextmanager
    def in_provider(self) -> Iterator[None]:
        self.provider_thread = threading.get_ident()
        try:
            yield
        finally:
            self.provider_thread = None

    def serve(self, native: _native.Share | _native.Subscription) -> None:
        self._served = native
        with _lock:
            _watchers.add(self)
            if sys.modules.get("torch") is not None:
                _watch_optimizers()

    def set_destinations(self, parts: list[Part]) -> None:
        self._destinations, self._watches_destinations = parts, False

    def add_pull(self, pull: Handle[Any]) -> None:
        """Tracks a background pull, to cancel it if the caller frees one of its destinations."""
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

    def stop_writing(self, storages: set[Any]) -> None:
        pulls = self._pulls_in_progress()
        written = (each for part in self._destinations for each in storages_of(part.tensor))
        if pulls and not storages.isdisjoint(written):
            for pull in pulls:
                pull.cancel()

    def may_be_serving(self) -> bool:
        if isinstance(self._served, _native.Share):
            return self._served.version() is not None
        return self._served is not None

    def retract_from(self, extents: list[tuple[int, int]]) -> None:
        """Retracts the version on offer if it lies in any of these (address, size) ranges."""
        # A share or subscription that closes meanwhile has nothing to retract.
        with contextlib.suppress(InvalidArgument, Cancelled):
            if self._served is not None and self._served.serves(extents):
                for pull in self._pulls_in_progress():
                    pull.cancel()  # A retract would wait for it.
                self._served.retract()


_lock = threading.Lock()
_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
_steps = 0


def optimizer_steps() -> int:
    """Counts optimizer steps in this process. Fused ones do not bump tensors' version counters."""
    return _steps


def _watchers_safe_to_call() -> list[Watcher]:
    """Leaves out any whose publish or pull this thread is in: a retract would deadlock."""
    with _lock:
        return [
            watcher for watcher in _watchers if watcher.provider_thread != threading.get_ident()
        ]


def _extent_of(parameter: Any) -> tuple[int, int]:
    plain = plain_tensor(parameter)
    return (0, 0) if storage_of(plain) is None else (plain.data_ptr(), plain.nbytes)


def _before_step(optimizer: Any, *arguments: object) -> None:
    global _steps
    _steps += 1
    if watchers := [watcher for watcher in _watchers_safe_to_call() if watcher.may_be_serving()]:
        stepped = (each for group in optimizer.param_groups for each in group["params"])
        extents = [_extent_of(p) for p in stepped if p.requires_grad or p.grad is not None]
        for watcher in watchers:
            watcher.retract_from(extents)


def before_moving(storages: list[Any]) -> None:
    """Ends every read from these storages and every pull into them."""
    moving = set(storages)
    extents = [(storage.data_ptr(), storage.nbytes()) for storage in storages]
    for watcher in _watchers_safe_to_call():
        watcher.stop_writing(moving)
        watcher.retract_from(extents)


class _StorageHooks(weakref.ref[Any]):
    """The methods of a storage that free its memory. `share_memory_()` calls the last two."""

    __slots__ = ()

    def _move(self, method: str, *arguments: Any, **options: Any) -> Any:
        storage = self()
        assert storage is not None  # The caller has it.
        before_moving([storage])
        return getattr(type(storage), method)(storage, *arguments, **options)

    def resize(self, *arguments: Any, **options: Any) -> Any:
        return self._move("resize_", *arguments, **options)

    def share_fd(self, *arguments: Any, **options: Any) -> Any:
        return self._move("_share_fd_cpu_", *arguments, **options)

    def share_filename(self, *arguments: Any, **options: Any) -> Any:
        return self._move("_share_filename_cpu_", *arguments, **options)


def watch_storages(parts: list[Part]) -> None:
    """Hooks the parts' storage objects, and no other storage."""
    for storage in (each for part in parts for each in storages_of(part.tensor)):
        if "resize_" not in (methods := vars(storage)):
            hooks = _StorageHooks(storage)
            methods.update(
                resize_=hooks.resize,
                _share_fd_cpu_=hooks.share_fd,
                _share_filename_cpu_=hooks.share_filename,
            )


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
