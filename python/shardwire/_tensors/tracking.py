"""Where PyTorch keeps a storage's address and a tensor's version counter.

The engine reads these words itself, since it must not wait for the GIL to answer a reader. PyTorch
does not publish their places, so they are found once by watching a scratch tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from shardwire._errors import Unsupported
from shardwire._native import read_word

if TYPE_CHECKING:
    import torch

Tracking = tuple[int, int, int, int]
"""As in C++: the storage's word, its size, and the two counters' words. 0 stands for none."""
UNTRACKED: Tracking = (0, 0, 0, 0)


class _Offsets(NamedTuple):
    data: int
    size: int
    """Both in a StorageImpl."""
    counter: int
    """In a TensorImpl: the pointer to its VersionCounter."""
    version: int
    """In that."""


def _first(offsets: range, fits: Callable[[int], bool]) -> int:
    for offset in offsets:
        if fits(offset):
            return offset
    raise Unsupported("this release of PyTorch lays its tensors out in a way that is unknown here")


@functools.cache
def _offsets() -> _Offsets:
    import torch

    with torch.inference_mode(False):
        tensor = torch.zeros(1237, dtype=torch.uint8, device="cpu")
        for _ in range(77):
            tensor.add_(1)
        # Both have its storage. Only the first shares its counter, and the others have one each.
        alias, strangers = tensor.detach(), [tensor.data, tensor.data]
    storage = tensor.untyped_storage()

    def holds_counter(offset: int) -> bool:
        own, same, *others = (read_word(t._cdata + offset) for t in (tensor, alias, *strangers))
        return own == same and len({0, own, *others}) == 4

    counter = _first(range(0, 96, 8), holds_counter)
    found = read_word(tensor._cdata + counter)
    return _Offsets(
        _first(range(0, 64, 8), lambda at: read_word(storage._cdata + at) == storage.data_ptr()),
        _first(range(0, 64, 8), lambda at: read_word(storage._cdata + at) == storage.nbytes()),
        counter,
        _first(range(0, 20, 4), lambda at: read_word(found + at) % 2**32 == tensor._version),
    )


def _counter_word(alias: torch.Tensor, offsets: _Offsets) -> int:
    counter = read_word(alias._cdata + offsets.counter)  # None in inference mode.
    return counter and counter + offsets.version


def track(
    tensor: torch.Tensor, storage: torch.UntypedStorage, wrapper: torch.Tensor | None
) -> tuple[Tracking, object]:
    """The words of a plain tensor, and what keeps them and the memory alive.

    That is never the tensor itself, whose contents `tensor.data = ...` or `module.to()` may swap.
    """
    offsets, alias = _offsets(), tensor.detach()
    words = storage._cdata + offsets.data, storage.nbytes(), _counter_word(alias, offsets)
    if wrapper is None:
        return (*words, 0), (storage, alias)
    import torch

    with torch._C._DisableTorchDispatch():  # Only its counter is wanted, which takes a tenth.
        outer = torch.Tensor.detach(wrapper)
    return (*words, _counter_word(outer, offsets)), (storage, alias, outer)


def extent_words(storage: torch.UntypedStorage) -> tuple[int, int]:
    """The words that change when the storage moves or is resized."""
    offsets = _offsets()
    return storage._cdata + offsets.data, storage._cdata + offsets.size
