"""Parts, and their conversion to the native module's form."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardwire import _native
from shardwire._arguments import Shape, checked_key, flag, integers
from shardwire._errors import Error, InvalidArgument
from shardwire._slices import AnySlice, native_slice
from shardwire._tensors.fsdp import drop_cached_copies, gathered_groups, gathered_storages
from shardwire._tensors.unwrapping import (
    Shard,
    clear_cached_scale,
    is_zero3,
    own_layout,
    plain_tensor,
    storage_of,
)
from shardwire._tensors.views import is_tensor, view_of


@dataclass(frozen=True, eq=False)
class Part:
    """A local `tensor` that holds `slice` of `key`. The tensor has the slice's local shape."""

    key: str
    tensor: Any = field(repr=False)
    slice: AnySlice | None = None
    """None means the whole key, or what a DTensor's placements say."""
    global_shape: Sequence[int] | None = None
    """A source with a slice needs it. A destination that has it is checked against the source."""
    snapshot: bool = field(default=False, kw_only=True)
    """For `share`: copy this part at each publish, because it changes outside `update`. Ranks may
    differ in it, as in BatchNorm's statistics, and it is read from the lowest."""


@dataclass(frozen=True, eq=False)
class Staged(Part):
    """For `subscribe`: a key, or a slice of it, that has no destination and is given to `load`."""

    tensor: None = field(default=None, kw_only=True, repr=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelPart(Part):
    """A Part taken from a whole model, with what the model tells about it."""

    is_copy: bool = False
    """A copy that `state_dict()` made, and not the model's own memory."""
    is_weight_buffer: bool = False
    """A buffer that holds weights, so that, unlike other buffers, it must be equal on all ranks."""
    fallback_key: str = ""
    """As a destination, it reads this key if the source lacks its own."""
    tied_key: str = ""
    """As a destination, it also holds this key of a tied weight, if the source has that."""
    unsaved_buffers: tuple[str, ...] = field(default=(), repr=False)
    """The names of the model's buffers that are not in its state dict."""


COPY_AS_DESTINATION = (
    "it is a copy, as a state_dict() hook makes, so the model would go on computing with the old "
    "values; give Parts that are views of the model's parameters"
)


Parts = Part | Iterable[Part | Sequence[Part]] | Mapping[str, Any]


def _leaves(key: str, value: Any) -> Iterator[Part]:
    if isinstance(value, Mapping | list | tuple):
        for name, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{key}.{name}", inner)
    elif isinstance(value, Part):
        raise InvalidArgument(f"'{key}' is a Part, which has its own key; give Parts in a list")
    else:
        yield Part(key, value)


def list_parts(parts: Parts) -> list[Part]:
    """The keys of nested dicts and lists are joined by dots, as in a module's state dict.

    A list of Parts may hold lists of them, as the layout helpers return.
    """
    if isinstance(parts, Part):
        return [parts]
    if isinstance(parts, Mapping):
        leaves: dict[str, Part] = {}
        for key, value in parts.items():
            for leaf in _leaves(str(key), value):
                if leaves.setdefault(leaf.key, leaf) is not leaf:
                    raise InvalidArgument(f"two entries of the dict have the key '{leaf.key}'")
        return list(leaves.values())
    if hasattr(parts, "state_dict"):
        raise InvalidArgument(f"give the {type(parts).__name__}'s state_dict(), or Parts")
    if is_tensor(parts) or not isinstance(parts, Iterable):
        raise InvalidArgument(f"give Parts or a dict of tensors, not a {type(parts).__name__}")
    listed: list[Any] = []
    for entry in parts:
        if isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[0], str):
            raise InvalidArgument("give Parts or a dict of tensors; wrap named pairs in dict()")
        listed += entry if isinstance(entry, list | tuple) else [entry]
    for part in listed:
        if not isinstance(part, Part):
            raise InvalidArgument(
                f"give Parts or a dict of tensors, not {type(part).__name__}s; "
                "share and subscribe also take the module itself"
            )
    return listed


def _shards_of(part: Part, writable: bool) -> tuple[Shape | None, list[Shard]]:
    shape = None if part.global_shape is None else integers(part.global_shape, "global_shape")
    own = own_layout(part.tensor, writable=writable)
    if own is None:
        return shape, [Shard(part.tensor, part.slice)]
    kind = "ZeRO-3 parameter" if is_zero3(part.tensor) else type(part.tensor).__name__
    if part.slice is not None:
        raise InvalidArgument(f"a {kind}'s placements are its slice; it takes no other")
    if shape not in (None, own.shape):
        raise InvalidArgument(f"the {kind} has shape {own.shape}, not {shape}")
    return own


def _native_parts(part: Part, writable: bool) -> Iterator[_native.Part]:
    key, snapshot = checked_key(part.key), flag(part.snapshot, "snapshot")
    if isinstance(part, Staged):
        shape = None if part.global_shape is None else integers(part.global_shape, "global_shape")
        yield _native.staged_part(key, native_slice(part.slice), shape)
        return
    model = part if isinstance(part, ModelPart) else None
    is_copy = model is not None and model.is_copy
    if writable and is_copy:
        raise InvalidArgument(COPY_AS_DESTINATION)
    if model is not None and model.is_weight_buffer:
        snapshot, is_copy = False, True  # Still copied, but ranks may not differ in it.
    shape, shards = _shards_of(part, writable)
    for tensor, slice in shards:
        plain = plain_tensor(tensor)
        if plain is not tensor and writable:
            clear_cached_scale(tensor)
        view = view_of(plain, writable=writable, wrapper=None if plain is tensor else tensor)
        common = view, native_slice(slice), shape, snapshot, is_copy
        yield _native.Part(key, *common, model.fallback_key if model else "", model is not None)
        if writable and model is not None and model.tied_key:
            yield _native.Part(model.tied_key, *common, key, False)


def native_parts(
    parts: list[Part], *, writable: bool, in_place: bool = False
) -> list[_native.Part]:
    """`in_place` says that peers will read the tensors' own memory, long after this call."""
    gathered = gathered_storages(gathered_groups()) if writable or in_place else set()
    translated: list[_native.Part] = []
    for part in parts:
        try:
            if gathered and storage_of(part.tensor) in gathered:
                raise InvalidArgument(
                    "it is a copy that FSDP has gathered and will free, and not the shard that it "
                    "keeps; give the module itself, or its state_dict()"
                )
            translated += _native_parts(part, writable)
        except Error as error:
            verb = "read" if writable else "publish"
            raise type(error)(f"cannot {verb} '{part.key}': {error}") from error.__cause__
    if writable:
        drop_cached_copies(part.tensor for part in parts)
    return translated
