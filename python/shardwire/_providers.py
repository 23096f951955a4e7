"""Providers give the engine a model's tensors, and notice when those get other memory."""

from __future__ import annotations

import dataclasses
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from shardwire import _native
from shardwire._checkpoints._experts import is_expert, match_experts
from shardwire._checkpoints._naming import (
    Naming,
    PublishedShapes,
    Shaped,
    has_checkpoint_names,
    published_shapes,
)
from shardwire._checkpoints._overrides import Overrides, for_checkpoint
from shardwire._errors import Cancelled, InvalidArgument
from shardwire._parts import COPY_AS_DESTINATION, ModelPart, Part, Parts, list_parts, native_parts
from shardwire._retraction import Watcher, watch_storages
from shardwire._tensors.flat_parameters import flat_parts
from shardwire._tensors.fsdp import drop_cached_copies
from shardwire._tensors.modules import Module, is_module, module_parts, warn_of_copies
from shardwire._tensors.signature import (
    Signature,
    module_signature,
    partitions_signature,
    signature_of,
)
from shardwire._tensors.tracking import fields_of, storage_fields
from shardwire._tensors.unwrapping import (
    clear_cached_scale,
    is_sharded_tensor,
    is_zero3,
    plain_tensor,
    refuse_placeholders,
    storages_of,
)
from shardwire._tensors.views import is_parameter, is_torch

Model = Parts | Module | Callable[[], Parts | Module]
OnTensors = Callable[[Iterable[Any]], None] | None

_Result = TypeVar("_Result")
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


def weak_callback(method: Callable[..., _Result]) -> Callable[..., _Result]:
    """Holds `method` weakly, since the garbage collector cannot see a cycle through C++."""
    reference = weakref.WeakMethod(method)

    def call(*arguments: Any) -> _Result:
        if (alive := reference()) is None:
            raise Cancelled("the call was cancelled")
        return alive(*arguments)

    return call


class _ParameterAddresses:
    """Notices `parameter.data = ...`, which is how PyTorch offloads, converts and flattens."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._plain: list[Any] = []
        self.wrapped: list[Any] = []
        for tensor in tensors:
            if is_parameter(tensor) and not is_zero3(tensor) and not is_sharded_tensor(tensor):
                (self._plain if plain_tensor(tensor) is tensor else self.wrapped).append(tensor)
        self._known = self._current()

    def _current(self) -> tuple[bytes, bytes]:
        return fields_of(self._plain), fields_of(list(map(plain_tensor, self.wrapped)))

    def have_changed(self) -> bool:
        return self._current() != self._known


class Provider:
    """Gives the engine the parts of a model as they are now."""

    def __init__(self, *, writable: bool, served: bool, on_tensors: OnTensors = None) -> None:
        self._on_tensors = on_tensors
        self._writable = writable
        self._served = served
        self._parts: list[Part] = []
        self.unsaved_buffers: tuple[str, ...] = ()
        self._addresses = _ParameterAddresses(())
        self.watcher = Watcher()
        self.needs_finish_pull = False
        """A pull has begun to write, and `finish_pull` has not been called since."""
        self.needs_keys = False
        """The destinations depend on which keys are published, so `set_keys` must be called."""
        self._published: PublishedShapes | None = None
        self._naming = Naming()

    def set_keys(self, keys: Mapping[str, Shaped]) -> None:
        """The engine calls this, and then `provide`, whenever other keys are published."""
        self._published = published_shapes(keys)

    def published_overrides(self, overrides: Overrides) -> Overrides:
        """`dtype_overrides`, with those that name live tensors put in terms of the published."""
        return overrides

    def provide(self) -> list[_native.Part]:
        raise NotImplementedError

    def has_changed(self) -> bool:
        """Whether the engine must call `provide` again. It asks before a publish or a pull."""
        raise NotImplementedError

    def begin_write(self) -> bool:
        """The engine calls this once a pull's version is ready, just before it writes."""
        if self._addresses.have_changed():
            raise InvalidArgument(
                "the model's parameters got other memory while the pull was waiting; pull again"
            )
        self.needs_finish_pull = True
        for parameter in self._addresses.wrapped:
            clear_cached_scale(parameter)
        return True

    def finish_pull(self) -> tuple[str, ...]:
        """Returns the model's buffers that no pull restores."""
        self.needs_finish_pull = False
        # A forward pass may have made copies of the old values while the pull was waiting.
        drop_cached_copies(part.tensor for part in self._parts)
        return self.unsaved_buffers

    def finish_publish(self) -> None:
        """Releases temporary tensors that were kept only for the publish to copy."""

    def release(self) -> None:
        """Forgets every storage, and keeps only what the next `provide` needs."""
        self._addresses = _ParameterAddresses(())
        self.watcher.set_destinations([])

    def _as_published(self, parts: list[Part], module: Any) -> list[Part]:
        if module is not None and (self._published is not None or not self._writable):
            parts = self._naming.apply(module, parts, self._published)
        return parts if self._published is None else match_experts(parts, self._published)

    def _translate(self, parts: list[Part], module: Any = None) -> list[_native.Part]:
        refuse_placeholders(parts)
        if self._on_tensors is not None:
            self._on_tensors(part.tensor for part in parts)
        published = self._as_published(parts, module)
        native = native_parts(published, writable=self._writable, in_place=self._served)
        if self._served:
            watch_storages(parts)
        # All parts of one model share one tuple, which must count only once.
        lists = {
            id(p.unsaved_buffers): p.unsaved_buffers for p in parts if isinstance(p, ModelPart)
        }
        self.unsaved_buffers = tuple(name for names in lists.values() for name in names)
        if self._writable:
            self._parts = parts
            self.watcher.set_destinations(parts)
        return native


class _StaticProvider(Provider):
    """For a dict or Parts. A tensor stays bound to its first storage, unless it is a Parameter."""

    def __init__(
        self, parts: list[Part], *, writable: bool, served: bool, on_tensors: OnTensors
    ) -> None:
        super().__init__(writable=writable, served=served, on_tensors=on_tensors)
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
        self.needs_keys = writable and any(is_expert(part.key) for part in parts)

    def _rebind(self, parts: list[Part]) -> None:
        self._native: list[_native.Part] | None = self._translate(parts)
        self._bound_to = self._published
        storages = (each for part in parts for each in storages_of(part.tensor))
        self._extents = _native.WordWatch([at for each in storages for at in storage_fields(each)])
        self._addresses = _ParameterAddresses(part.tensor for part in parts)

    def has_changed(self) -> bool:
        return self._always_changes or self._extents.has_changed() or self._addresses.have_changed()

    def provide(self) -> list[_native.Part]:
        # The engine does not ask before its first calls.
        if self._native is None or self._bound_to is not self._published or self.has_changed():
            self._rebind(self._parts)
        assert self._native is not None
        return self._native

    def release(self) -> None:
        super().release()
        self._native, self._extents = None, _native.WordWatch([])


def _alias(tensor: Any) -> Any:
    """A tensor with the same memory, which is not affected by `tensor.data = ...`."""
    if not is_torch(tensor) or is_parameter(tensor) or is_sharded_tensor(tensor):
        return tensor
    return tensor.detach().requires_grad_(tensor.requires_grad and not tensor.is_inference())


class _ModelState(NamedTuple):
    """What a module or a callable gave at one moment."""

    module: Any
    given: Mapping[str, Any] | list[Part] | None
    """None for a module whose signature needed no `state_dict()`."""
    signature: Signature | None


def _depends_on_keys(module: Any, keys: Iterable[str]) -> bool:
    return (module is not None and has_checkpoint_names(module)) or any(map(is_expert, keys))


class _DynamicProvider(Provider):
    """For a module or a callable, which is asked for its tensors at each publish or pull."""

    def __init__(
        self, model: Any, *, writable: bool, served: bool, one_of_many: bool, on_tensors: OnTensors
    ) -> None:
        super().__init__(writable=writable, served=served, on_tensors=on_tensors)
        self._one_of_many = one_of_many
        self._partitions: bytes | None = None
        """The signature of ZeRO-3's partitions, if the module has any."""
        self._model = model
        self._known_copies: set[str] = set()
        self._signature: Signature | None = None
        self._needs_state_dict = False
        """The module has no signature of its own, and is not walked again until it changes."""
        self._states: dict[int, _ModelState] = {}
        """By thread, the state that a call in progress read. It keeps temporary tensors alive."""
        if writable and is_module(model):
            self.needs_keys = _depends_on_keys(model, dict(model.named_parameters()))
        elif writable:
            self._inspect_callable()

    def _inspect_callable(self) -> None:
        """Refuses destinations that are freed with the callable's result: no model uses them."""
        state = self._read_state()
        parts = self._parts_of(state)[0]
        self.needs_keys = _depends_on_keys(state.module, (str(part.key) for part in parts))
        if sys.modules.get("torch") is None:
            return
        from torch.multiprocessing.reductions import StorageWeakRef

        storages = {
            part.key: StorageWeakRef(storage)
            for part in parts
            for storage in storages_of(part.tensor)
            if storage.resizable()  # Others are borrowed, as from NumPy.
        }
        del state, parts
        for key, storage in storages.items():
            if storage.expired():
                raise InvalidArgument(f"cannot read '{key}': {COPY_AS_DESTINATION}")

    def _read_state(self) -> _ModelState:
        with self.watcher.in_provider():
            current = self._model if is_module(self._model) else self._model()
            module = current if is_module(current) else None
            if module is not None and not self._needs_state_dict:
                if (signature := module_signature(module)) is not None:
                    return _ModelState(module, None, [id(module), signature])
                self._needs_state_dict = True
            # A lone trainer must offer whole tensors, which FSDP1's state_dict() gathers.
            given: Any = flat_parts(module) if module is not None and self._one_of_many else None
            if given is None:
                given = current if module is None else module.state_dict()
        given = given if isinstance(given, Mapping) else list_parts(given)
        signature = signature_of(given)
        return _ModelState(module, given, signature and [id(module), signature])

    def _parts_of(self, state: _ModelState) -> tuple[list[Part], list[Any]]:
        """The parts, and the tensors among which the model's parameters are."""
        given = state.module.state_dict() if state.given is None else state.given
        if state.module is None or not isinstance(given, Mapping):
            listed = _given_parts(given)
            return listed, [part.tensor for part in listed]
        parts, parameters = module_parts(state.module, given, writable=self._writable)
        copies = [p.key for p in parts if p.is_copy and p.key not in self._known_copies]
        self._known_copies.update(copies)
        warn_of_copies([] if self._writable else copies, "each publish copies", stacklevel=5)
        return list(parts), parameters

    def has_changed(self) -> bool:
        state = self._read_state()
        changed = state.signature is None or state.signature != self._signature
        if not changed and self._partitions is not None:
            changed = partitions_signature(state.module) != self._partitions
        if changed or not self._writable:
            self._states[threading.get_ident()] = state
        return changed

    def provide(self) -> list[_native.Part]:
        state = self._states.pop(threading.get_ident(), None) or self._read_state()
        self._signature, self._needs_state_dict = None, False
        parts, parameters = self._parts_of(state)
        native = self._translate(parts, state.module)
        self._addresses = _ParameterAddresses(parameters if self._writable else ())
        if not any(map(is_zero3, parameters)):
            self._signature, self._partitions = state.signature, None
        elif state.module is not None and not self._writable:  # A pull also fills gathered copies.
            self._signature, self._partitions = state.signature, partitions_signature(state.module)
        return native

    def published_overrides(self, overrides: Overrides) -> Overrides:
        if not overrides or "transformers" not in sys.modules:
            return overrides
        self.provide()
        return for_checkpoint(overrides, self._naming.conversion, self._naming.prefix)

    def finish_publish(self) -> None:
        self._states.pop(threading.get_ident(), None)

    def release(self) -> None:
        super().release()
        self._parts = []
        self._states.clear()


def provider_for(
    model: Any,
    *,
    writable: bool,
    served: bool,
    one_of_many: bool = False,
    on_tensors: OnTensors = None,
) -> Provider:
    """`served` says whether peers will read the model's own memory.

    `one_of_many` says that this is one of several trainers, which each offer their own shards.
    `on_tensors` is shown the model's own tensors whenever those are bound.
    """
    if getattr(model, "__name__", "") == "state_dict" and is_module(
        getattr(model, "__self__", None)
    ):
        model = model.__self__
    if callable(model):
        return _DynamicProvider(
            model, writable=writable, served=served, one_of_many=one_of_many, on_tensors=on_tensors
        )
    return _StaticProvider(
        _given_parts(model), writable=writable, served=served, on_tensors=on_tensors
    )
