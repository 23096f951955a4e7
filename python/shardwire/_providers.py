"""What `share` and `subscribe` look at before each publish and pull."""

from __future__ import annotations

import dataclasses
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from shardwire import _native
from shardwire._errors import InvalidArgument
from shardwire._fsdp import drop_derived_copies
from shardwire._modules import Module, is_module, module_parts, warn_of_copies
from shardwire._parts import COPY_AS_DESTINATION, ModelPart, Part, Parts, list_parts, native_parts
from shardwire._retraction import Watcher, watch_storages
from shardwire._tracking import extent_words
from shardwire._unwrapping import (
    is_sharded_tensor,
    is_zero3,
    plain_tensor,
    refuse_placeholders,
    storages_of,
)
from shardwire._views import is_parameter, is_torch

Model = Parts | Module | Callable[[], Parts | Module]

_NORM_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def _given_parts(given: Parts) -> list[Part]:
    parts = list_parts(given)
    if isinstance(given, Mapping) and hasattr(given, "_metadata"):  # From Module.state_dict().
        parts = [ModelPart(part.key, part.tensor) for part in parts]
    # A dict does not say which tensors are buffers, but PyTorch's own have these names.
    return [
        dataclasses.replace(part, snapshot=True)
        if str(part.key).endswith(_NORM_STATISTICS)
        else part
        for part in parts
    ]


class _Addresses:
    """Notices `parameter.data = ...`, which is how PyTorch offloads, converts and flattens."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._plain: list[Any] = []
        self._wrapped: list[Any] = []
        for tensor in tensors:
            if is_parameter(tensor) and not is_zero3(tensor) and not is_sharded_tensor(tensor):
                (self._plain if plain_tensor(tensor) is tensor else self._wrapped).append(tensor)
        self._known = self._current()

    def _current(self) -> list[int]:
        return [each.data_ptr() for each in (*self._plain, *map(plain_tensor, self._wrapped))]

    def have_changed(self) -> bool:
        return self._current() != self._known


class Provider:
    """Gives the engine the parts of a model as they are now."""

    def __init__(self, *, writable: bool, served: bool) -> None:
        self._writable = writable
        self._served = served
        self._parts: list[Part] = []
        self._unsaved_buffers: tuple[str, ...] = ()
        self._addresses = _Addresses(())
        self.watcher = Watcher()
        self.is_unfinished = False
        """A pull has begun to write, and `finish_pull` has not been called since."""

    def for_engine(self) -> tuple[Callable[[], list[_native.Part]], Callable[[], bool] | None]:
        """What gives the parts, and what tells if they have changed.

        Both refer to this weakly: the garbage collector cannot see a cycle through the engine.
        """
        return partial(type(self)._provide, weakref.proxy(self)), None

    def check_for_engine(self) -> Callable[[], bool]:
        """What the engine calls once a pull's version is ready."""
        return partial(Provider._check_unmoved, weakref.proxy(self))

    def _check_unmoved(self) -> bool:
        if self._addresses.have_changed():
            raise InvalidArgument(
                "the model's parameters got other memory while the pull was waiting; pull again"
            )
        self.is_unfinished = True
        return True

    def finish_pull(self) -> tuple[str, ...]:
        """Returns the model's buffers that no pull restores."""
        self.is_unfinished = False
        # A forward pass may have made copies of the old values while the pull was waiting.
        drop_derived_copies(part.tensor for part in self._parts)
        return self._unsaved_buffers

    def _provide(self) -> list[_native.Part]:
        raise NotImplementedError

    def _translate(self, parts: list[Part]) -> list[_native.Part]:
        refuse_placeholders(parts)
        native = native_parts(parts, writable=self._writable, in_place=self._served)
        if self._served:
            watch_storages(each for part in parts for each in storages_of(part.tensor))
        lists = {
            id(p.unsaved_buffers): p.unsaved_buffers for p in parts if isinstance(p, ModelPart)
        }
        self._unsaved_buffers = tuple(name for names in lists.values() for name in names)
        if self._writable:
            self._parts = parts
            self.watcher.set_destinations(parts)
        return native


class _BoundParts(Provider):
    """A dict or Parts: the storage that they had at first, or that a Parameter has now."""

    def __init__(self, parts: list[Part], *, writable: bool, served: bool) -> None:
        super().__init__(writable=writable, served=served)
        for part in parts:
            if isinstance(part, ModelPart) and part.is_copy and not writable:
                raise InvalidArgument(
                    f"cannot publish '{part.key}': it is a copy that state_dict() made, and would "
                    "never change; give a callable that makes the Parts anew"
                )
        self._rebind(parts)
        self._parts = [dataclasses.replace(part, tensor=_alias(part.tensor)) for part in parts]
        # ZeRO-3 gives a parameter other memory whenever it gathers it.
        self._always_changes = any(is_zero3(part.tensor) for part in parts)

    def for_engine(self) -> tuple[Callable[[], list[_native.Part]], Callable[[], bool] | None]:
        provide, _ = super().for_engine()
        return provide, partial(_BoundParts._has_changed, weakref.proxy(self))

    def _rebind(self, parts: list[Part]) -> None:
        self._native = self._translate(parts)
        storages = (each for part in parts for each in storages_of(part.tensor))
        self._extents = _native.WordWatch([w for each in storages for w in extent_words(each)])
        self._addresses = _Addresses(part.tensor for part in parts)

    def _has_changed(self) -> bool:
        return self._always_changes or self._extents.has_changed() or self._addresses.have_changed()

    def _provide(self) -> list[_native.Part]:
        if self._has_changed():
            self._rebind(self._parts)
        return self._native


def _alias(tensor: Any) -> Any:
    """The same memory, but not affected by `tensor.data = ...`."""
    if not is_torch(tensor) or is_parameter(tensor) or is_sharded_tensor(tensor):
        return tensor
    return tensor.detach().requires_grad_(tensor.requires_grad and not tensor.is_inference())


class _FollowedParts(Provider):
    """A module or a callable: whatever it holds now."""

    def __init__(self, model: Any, *, writable: bool, served: bool) -> None:
        super().__init__(writable=writable, served=served)
        self._model = model
        self._known_copies: set[str] = set()
        if writable and not is_module(model):
            self._refuse_temporaries()

    def _refuse_temporaries(self) -> None:
        """Memory that only the callable's result holds is no part of any model."""
        if sys.modules.get("torch") is None:
            return
        from torch.multiprocessing.reductions import StorageWeakRef

        storages = {
            part.key: StorageWeakRef(storage)
            for part in self._current()[0]
            for storage in storages_of(part.tensor)
            if storage.resizable()  # Others are borrowed, as from NumPy.
        }
        for key, storage in storages.items():
            if storage.expired():
                raise InvalidArgument(f"cannot read '{key}': {COPY_AS_DESTINATION}")

    def _current(self) -> tuple[list[Part], list[Any]]:
        """The parts, and the tensors among which the model's parameters are."""
        current = self._model if is_module(self._model) else self._model()
        if not is_module(current):
            given = _given_parts(current)
            return given, [part.tensor for part in given]
        parts, parameters = module_parts(current, writable=self._writable)
        copies = [p.key for p in parts if p.is_copy and p.key not in self._known_copies]
        self._known_copies.update(copies)
        warn_of_copies([] if self._writable else copies, "each publish copies", stacklevel=4)
        return list(parts), parameters

    def _provide(self) -> list[_native.Part]:
        self.watcher.busy_thread = threading.get_ident()
        try:
            parts, parameters = self._current()
            native = self._translate(parts)
            self._addresses = _Addresses(parameters if self._writable else ())
            return native
        finally:
            self.watcher.busy_thread = None


def provider_for(model: Any, *, writable: bool, served: bool) -> Provider:
    """`served` says whether peers will read the model's own memory."""
    if getattr(model, "__name__", "") == "state_dict" and is_module(
        getattr(model, "__self__", None)
    ):
        model = model.__self__
    if callable(model):
        return _FollowedParts(model, writable=writable, served=served)
    return _BoundParts(_given_parts(model), writable=writable, served=served)
