"""Where PyTorch keeps a storage's address, and a tensor's shape and version counter.

The engine reads these fields straight from PyTorch's C++ objects, since it must not wait for the
GIL to answer a reader. Their offsets are not public, so they are found once with a scratch tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from shardwire._errors import Unsupported
from shardwire._native import read_word, tensor_fields

if TYPE_CHECKING:
    import torch

Tracking = tuple[int, int, int, int]
"""The address of the storage's data pointer, the storage's size, and the addresses of the version
counters of the tensor and of its wrapper. 0 stands for none."""
UNTRACKED: Tracking = (0, 0, 0, 0)


class _Offsets(NamedTuple):
    data: int
    size: int
    """Both in a StorageImpl."""
    counter: int
    """In a TensorImpl: the pointer to its VersionCounter."""
    version: int
    """In a VersionCounter: the count."""


def _first(offsets: range, fits: Callable[[int], bool]) -> int:
    for offset in offsets:
        if fits(offset):
            return offset
    raise Unsupported("this release of PyTorch lays its tensors out in a way that is unknown here")


@functools.cache
def _offsets() -> _Offsets:
    import torch

    with torch.inference_mode(False):
        # An unusual size and version, which no other field is likely to hold.
        tensor = torch.zeros(1237, dtype=torch.uint8, device="cpu")
        for _ in range(77):
            tensor.add_(1)
        # All share its storage. `detach()` also shares its counter; each `.data` gets a new one.
        alias, separate = tensor.detach(), [tensor.data, tensor.data]
    storage = tensor.untyped_storage()

    def holds_counter(offset: int) -> bool:
        own, same, *others = (read_word(t._cdata + offset) for t in (tensor, alias, *separate))
        return own == same and len({0, own, *others}) == 4

    counter = _first(range(0, 96, 8), holds_counter)
    found = read_word(tensor._cdata + counter)
    return _Offsets(
        _first(range(0, 64, 8), lambda at: read_word(storage._cdata + at) == storage.data_ptr()),
        _first(range(0, 64, 8), lambda at: read_word(storage._cdata + at) == storage.nbytes()),
        counter,
        _first(range(0, 20, 4), lambda at: read_word(found + at) % 2**32 == tensor._version),
    )


class TensorOffsets(NamedTuple):
    impl: int
    """In the Python object: the pointer to its TensorImpl."""
    data: int
    size: int
    """Both in a StorageImpl. The others are in a TensorImpl."""
    storage: int
    rank: int
    """The sizes follow it, unless there are too many to fit before the strides."""
    strides: int
    storage_offset: int
    dtype: int
    dispatch_keys: int
    """They tell the device, the layout, and whether it is a conjugate or negative view."""


@functools.cache
def _tensor_offsets() -> TensorOffsets:
    import torch

    sizes, strides, start = (2, 3, 4, 6, 7), (211, 101, 53, 17, 1), 419
    with torch.inference_mode(False):
        memory = torch.zeros(1237, dtype=torch.complex64, device="cpu")
        views = [memory.as_strided(sizes, strides, start) for _ in range(4)]
        conjugates = [view.conj() for view in views]
        retyped = views[0].view(torch.float64)

    def find(*words: int) -> int:
        address = views[0]._cdata
        return _first(
            range(0, 192, 8),
            lambda at: all(read_word(address + at + 8 * i) == w for i, w in enumerate(words)),
        )

    def holds_keys(at: int) -> bool:
        plain, marked = ({read_word(t._cdata + at) for t in some} for some in (views, conjugates))
        return len(plain) == len(marked) == 1 and (plain.pop() ^ marked.pop()).bit_count() == 1

    def holds_dtype(at: int) -> bool:
        own, same, other = (read_word(t._cdata + at) % 2**16 for t in (*views[:2], retyped))
        return own == same != other

    after = find(start) + 8
    return TensorOffsets(
        _first(range(0, 48, 8), lambda at: read_word(id(retyped) + at) == retyped._cdata),
        _offsets().data,
        _offsets().size,
        find(memory.untyped_storage()._cdata),
        find(len(sizes), *sizes),
        find(*strides),
        find(start),
        _first(range(after, after + 32, 8), holds_dtype),
        _first(range(after, after + 32, 8), holds_keys),
    )


def fields_of(tensors: list[torch.Tensor]) -> bytes:
    """Differs from an earlier result if a tensor has other memory, or views it in another way."""
    if not tensors:
        return b""
    import torch

    offsets = _tensor_offsets()
    with torch._C.DisableTorchFunction():  # No Python code may run under the native loop.
        return tensor_fields(tensors, torch.Tensor, offsets)


def _counter_address(alias: torch.Tensor, offsets: _Offsets) -> int:
    counter = read_word(alias._cdata + offsets.counter)  # None in inference mode.
    return counter and counter + offsets.version


def track(
    tensor: torch.Tensor, storage: torch.UntypedStorage, wrapper: torch.Tensor | None
) -> tuple[Tracking, object]:
    """A plain tensor's Tracking, and an object that keeps those fields and the memory alive.

    That is an alias, since `tensor.data = ...` or `module.to()` may swap the tensor's contents.
    """
    offsets, alias = _offsets(), tensor.detach()
    fields = storage._cdata + offsets.data, storage.nbytes(), _counter_address(alias, offsets)
    if wrapper is None:
        return (*fields, 0), (storage, alias)
    import torch

    with torch._C._DisableTorchDispatch():  # Ten times as fast, and only its counter is needed.
        outer = torch.Tensor.detach(wrapper)
    return (*fields, _counter_address(outer, offsets)), (storage, alias, outer)


def storage_fields(storage: torch.UntypedStorage) -> tuple[int, int]:
    """The addresses of the storage's data pointer and size, which change if it moves or resizes."""
    offsets = _offsets()
    return storage._cdata + offsets.data, storage._cdata + offsets.size
