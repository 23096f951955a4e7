"""What `share` and `subscribe` look at before each publish and pull."""

from __future__ import annotations

import dataclasses
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from shardwire import _native
from shardwire._dtensor import local_tensor
from shardwire._parts import Part, Parts, list_parts, native_parts
from shardwire._views import is_lazy, is_tensor, is_torch

if TYPE_CHECKING:
    import torch


class Module(Protocol):
    """A torch.nn.Module, named so that type checkers need no torch."""

    def state_dict(self) -> dict[str, Any]: ...


Model = Parts | Module | Callable[[], Parts | Module]
Provider = Callable[[], list[_native.Part]]


def is_module(value: object) -> bool:
    module = sys.modules.get("torch")
    return module is not None and isinstance(value, module.nn.Module)


def _storage_of(tensor: Any) -> torch.UntypedStorage | None:
    """None where there is no torch memory to watch. Translating the tensor says if that is bad."""
    local = local_tensor(tensor)
    if not is_torch(local) or is_lazy(local):
        return None
    if local.numel() == 0 or not sys.modules["torch"]._C._has_storage(local):
        return None
    storage: torch.UntypedStorage = local.untyped_storage()
    return storage


def module_parts(module: Any) -> tuple[list[Part], list[str]]:
    """The tensors of a module's state dict, and the keys of those that are not its own memory."""
    # This comes first: it is what returns FSDP's parameters to their sharded form.
    entries = list_parts(module.state_dict())
    parameters = {_storage_of(tensor) for tensor in module.parameters()}
    buffers = {_storage_of(tensor) for tensor in module.buffers()}
    parts, copies = [], []
    for entry in entries:
        if not is_tensor(entry.tensor):
            continue  # Extra state.
        storage = _storage_of(entry.tensor)
        is_parameter = storage is None or storage in parameters
        if not is_parameter and storage not in buffers:
            copies.append(entry.key)
        parts.append(Part(entry.key, entry.tensor, snapshot=not is_parameter))
    return parts, copies


def warn_of_copies(keys: list[str], effect: str, *, stacklevel: int) -> None:
    if not keys:
        return
    others = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
    warnings.warn(
        f"state_dict() gives copies for {', '.join(keys[:5])}{others}. These will not follow "
        f"the module's memory, so {effect}; give Parts that are views of its parameters",
        stacklevel=stacklevel + 1,
    )


class _BoundParts:
    """A dict or Parts: the storage that they had at first, wherever a resize has moved it."""

    def __init__(self, parts: list[Part], writable: bool) -> None:
        self._writable = writable
        self._native = native_parts(parts, writable=writable)
        self._parts = [dataclasses.replace(part, tensor=_alias(part.tensor)) for part in parts]
        storages = (_storage_of(part.tensor) for part in parts)
        self._storages = [storage for storage in storages if storage is not None]
        self._extents = self._current_extents()

    def _current_extents(self) -> list[tuple[int, int]]:
        return [(storage.data_ptr(), storage.nbytes()) for storage in self._storages]

    def __call__(self) -> list[_native.Part]:
        extents = self._current_extents()
        if extents != self._extents:
            self._native = native_parts(self._parts, writable=self._writable)
            self._extents = extents
        return self._native


def _alias(tensor: Any) -> Any:
    """The same memory, but not affected by `tensor.data = ...`."""
    if not is_torch(tensor):
        return tensor
    return tensor.detach().requires_grad_(tensor.requires_grad and not tensor.is_inference())


class _FollowedParts:
    """A module or a callable: whatever it holds now."""

    def __init__(self, model: Any, writable: bool) -> None:
        self._model = model
        self._writable = writable
        self._known_copies: set[str] = set()

    def __call__(self) -> list[_native.Part]:
        current = self._model if is_module(self._model) else self._model()
        parts = self._module_parts(current) if is_module(current) else list_parts(current)
        return native_parts(parts, writable=self._writable)

    def _module_parts(self, module: torch.nn.Module) -> list[Part]:
        parts, copies = module_parts(module)
        new = [key for key in copies if key not in self._known_copies]
        self._known_copies.update(new)
        effect = "a pull does not reach the module" if self._writable else "each publish copies"
        warn_of_copies(new, effect, stacklevel=4)
        return parts


def provider_for(model: Any, *, writable: bool) -> Provider:
    if callable(model):
        return _FollowedParts(model, writable)
    return _BoundParts(list_parts(model), writable)


def weakly(provider: Provider) -> Provider:
    """For the engine to hold: the garbage collector cannot see a cycle that passes through it."""
    proxy: Provider = weakref.proxy(provider)
    return proxy
