"""Moves a module's tensors into other memory, and leaves every tensor object as it is."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardwire._errors import InvalidArgument, Unsupported
from shardwire._tensors.fsdp import reshard
from shardwire._tensors.unwrapping import plain_tensor, storages_of
from shardwire._tensors.views import is_lazy

if TYPE_CHECKING:
    import torch

_ALIGNMENT = 64
_LEAST_BETWEEN_RELEASES = 16 << 20
_MOST_RELEASES = 32


def _slots(module: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Each place where a submodule keeps a parameter or a buffer."""
    for layer in module.modules():
        for tensors in (layer._parameters, layer._buffers):
            yield from ((tensors, name) for name, tensor in tensors.items() if tensor is not None)


def check_adoptable(module: Any) -> None:
    import torch

    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        raise Unsupported(
            f"PyTorch {torch.__version__} cannot move a storage; use 2.13 or later, "
            "or make the parameters with Volume.empty"
        )
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if is_lazy(tensor):
            raise InvalidArgument(f"cannot adopt '{name}': it is lazy; run a forward pass first")
        if tensor.device.type not in ("cpu", "cuda", "meta"):
            raise Unsupported(
                f"cannot adopt '{name}': tensors on {tensor.device} are not supported"
            )


def materialise(module: Any, device: torch.device) -> None:
    """Like `to_empty`, but for meta tensors alone, and tied ones stay tied."""
    import torch

    slots = [(tensors, name, tensors[name]) for tensors, name in _slots(module)]
    slots = [slot for slot in slots if slot[2].is_meta]
    if not slots:
        return
    storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def allocate(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        if plain_tensor(tensor) is not tensor:
            return torch.empty_like(tensor, device=device)
        if (meta := tensor.untyped_storage()) not in storages:
            storages[meta] = torch.UntypedStorage(meta.nbytes(), device=device)
        new = torch.empty(0, dtype=tensor.dtype, device=device)
        return new.set_(storages[meta], tensor.storage_offset(), tensor.shape, tensor.stride())

    module._apply(allocate)
    successors: dict[int, torch.Tensor] = {}
    for tensors, name, old in slots:
        new = tensors[name] = successors.setdefault(id(old), tensors[name])
        if plain_tensor(new) is new:
            vars(new).update(vars(old))  # Such as the `weight_loader` of vLLM.


def movable_storages(module: Any) -> list[torch.UntypedStorage]:
    """Those of the parameters and persistent buffers. Pinned ones stay, to remain pinned."""
    import torch

    reshard(module)
    storages: dict[torch.UntypedStorage, None] = {}
    for layer in module.modules():
        unsaved = layer._non_persistent_buffers_set
        saved = (buffer for name, buffer in layer._buffers.items() if name not in unsaved)
        for tensor in (*layer._parameters.values(), *saved):
            plain = plain_tensor(tensor)
            if (
                plain is None
                or type(plain).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
            ):
                continue
            if plain.layout == torch.strided and not plain.is_pinned():
                storages.update(dict.fromkeys(storages_of(tensor)))
    return [storage for storage in storages if storage.nbytes() > 0]


@dataclass
class _Extent:
    """Storages that overlap, as those cut from one buffer may, and so must move as one."""

    start: int
    stop: int
    storages: list[torch.UntypedStorage]


def _extents(storages: list[torch.UntypedStorage]) -> list[_Extent]:
    """Host and GPU memory have one address space, so an extent lies on one device."""
    extents: list[_Extent] = []
    for storage in sorted(storages, key=lambda each: each.data_ptr()):
        start = storage.data_ptr()
        if not extents or start >= extents[-1].stop:
            extents.append(_Extent(start, start, []))
        extents[-1].stop = max(extents[-1].stop, start + storage.nbytes())
        extents[-1].storages.append(storage)
    return extents


def _release_freed_memory(gpus: set[torch.device]) -> None:
    """The allocators keep what is freed, and volume memory cannot reuse it."""
    import torch

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    if gpus:
        torch.cuda.empty_cache()


Allocate = Callable[[int, "torch.device"], "torch.UntypedStorage"]


def _move_extent(extent: _Extent, allocate: Allocate) -> None:
    # A lone storage becomes aligned. Several keep the alignment that each has.
    start = extent.start - (extent.start % _ALIGNMENT if len(extent.storages) > 1 else 0)
    block = allocate(extent.stop - start, extent.storages[0].device)
    places = []
    for storage in extent.storages:
        offset = storage.data_ptr() - start
        places.append(block[offset : offset + storage.nbytes()].copy_(storage))
    for storage, place in zip(extent.storages, places, strict=True):
        # Not `tensor.data = ...`, which would leave behind the views that FSDP and others keep.
        storage._swap_data_ptr_(place)  # type: ignore[attr-defined]


def move(storages: list[torch.UntypedStorage], allocate: Allocate) -> None:
    """Frees the old memory as it goes. If it fails, each storage is whole, here or there."""
    extents = _extents(storages)
    gpus = {storage.device for storage in storages if storage.is_cuda}
    total = sum(extent.stop - extent.start for extent in extents)
    between_releases = max(_LEAST_BETWEEN_RELEASES, total // _MOST_RELEASES)
    _release_freed_memory(gpus)
    freed = 0
    for extent in extents:
        _move_extent(extent, allocate)
        freed += extent.stop - extent.start
        if freed >= between_releases or extent is extents[-1]:
            _release_freed_memory(gpus)
            freed = 0
