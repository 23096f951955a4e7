"""Parts, and their translation for the engine."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardwire import _native
from shardwire._arguments import checked_key, flag, integers
from shardwire._dtensor import held_slice, is_dtensor, local_tensor
from shardwire._errors import Error, InvalidArgument
from shardwire._slices import AnySlice, native_slice
from shardwire._views import is_tensor, view_of


@dataclass(frozen=True, eq=False)
class Part:
    """Says that `tensor` is `slice` of `key`. The tensor has the slice's local shape."""

    key: str
    tensor: Any = field(repr=False)
    slice: AnySlice | None = None
    """None means the whole key, or what a DTensor's placements say."""
    global_shape: Sequence[int] | None = None
    """A source with a slice needs it. A destination that has it is checked against the source."""
    snapshot: bool = field(default=False, kw_only=True)
    """For `share`: copy this part at each publish, because it changes outside `update`."""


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


def _native_part(part: Part, writable: bool) -> _native.Part | None:
    tensor, slice = part.tensor, part.slice
    shape = None if part.global_shape is None else integers(part.global_shape, "global_shape")
    requires_grad = False
    if is_dtensor(tensor):
        if slice is not None:
            raise InvalidArgument("a DTensor's placements are its slice; it takes no other")
        if shape not in (None, tuple(tensor.shape)):
            raise InvalidArgument(f"the DTensor has shape {tuple(tensor.shape)}, not {shape}")
        slice, shape, requires_grad = held_slice(tensor), tuple(tensor.shape), tensor.requires_grad
        if slice is None:
            return None
    view = view_of(local_tensor(tensor), writable=writable, requires_grad=requires_grad)
    snapshot = flag(part.snapshot, "snapshot")
    return _native.Part(checked_key(part.key), view, native_slice(slice), shape, snapshot)


def native_parts(parts: Iterable[Part], *, writable: bool) -> list[_native.Part]:
    translated = []
    for part in parts:
        try:
            native = _native_part(part, writable)
        except Error as error:
            verb = "read" if writable else "publish"
            raise type(error)(f"cannot {verb} '{part.key}': {error}") from error.__cause__
        if native is not None:
            translated.append(native)
    return translated
