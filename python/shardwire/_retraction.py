"""Retracts what is served in place before PyTorch steps it or frees it."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from shardwire import _native
from shardwire._errors import Cancelled, InvalidArgument
from shardwire._unwrapping import plain_tensor, storage_of

_MOVING_METHODS = ("resize_", "_share_fd_cpu_", "_share_filename_cpu_")
"""Those of a storage that free its memory. The last two are behind `share_memory_()`."""


class Watcher:
    """Stands for a share, or a subscription that reshares, for as long as that has a provider."""

    def __init__(self) -> None:
        self._native: _native.Share | _native.Subscription | None = None
        self.busy_thread: int | None = None
        """The one that is inside the provider, and so inside a call that a retract would wait for."""

    def start(self, native: _native.Share | _native.Subscription) -> None:
        self._native = native
        with _lock:
            _watchers.add(self)
            if sys.modules.get("torch") is not None:
                _watch_optimizers()

    def may_be_serving(self) -> bool:
        if self.busy_thread == threading.get_ident():
            return False
        return not isinstance(self._native, _native.Share) or self._native.version() is not None

    def retract_from(self, extents: list[tuple[int, int]]) -> None:
        # One that closes meanwhile serves nothing.
        with contextlib.suppress(InvalidArgument, Cancelled):
            if self._native is not None and self._native.serves(extents):
                self._native.retract()


_lock = threading.Lock()
_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
_steps = 0


def optimizer_steps() -> int:
    """Counts all steps in this process. Fused optimizers leave no other trace."""
    return _steps


def _serving() -> list[Watcher]:
    with _lock:
        watchers = list(_watchers)
    return [watcher for watcher in watchers if watcher.may_be_serving()]


def _extent_of(parameter: Any) -> tuple[int, int]:
    plain = plain_tensor(parameter)
    return (0, 0) if storage_of(plain) is None else (plain.data_ptr(), plain.nbytes)


def _before_step(optimizer: Any, *arguments: object) -> None:
    global _steps
    _steps += 1
    if watchers := _serving():
        stepped = (each for group in optimizer.param_groups for each in group["params"])
        extents = [_extent_of(p) for p in stepped if p.requires_grad or p.grad is not None]
        for watcher in watchers:
            watcher.retract_from(extents)


def _move(reference: weakref.ref[Any], method: str, *arguments: Any, **options: Any) -> Any:
    storage = reference()
    assert storage is not None  # The caller has it.
    for watcher in _serving():
        watcher.retract_from([(storage.data_ptr(), storage.nbytes())])
    return getattr(type(storage), method)(storage, *arguments, **options)


def watch_storages(storages: Iterable[Any]) -> None:
    """Overrides the methods on these objects alone, so that other storages are not affected."""
    for storage in storages:
        if "resize_" not in storage.__dict__:
            reference = weakref.ref(storage)
            for method in _MOVING_METHODS:
                setattr(storage, method, functools.partial(_move, reference, method))


@functools.cache
def _watch_optimizers() -> None:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(_before_step)


def _forget_parent() -> None:
    global _lock
    _lock = threading.Lock()
    _watchers.clear()


os.register_at_fork(after_in_child=_forget_parent)
