"""The collective with which the ranks of a trainer exchange block maxima."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from shardwire._errors import InvalidArgument, PeerLost
from shardwire._group import collective_device, process_group
from shardwire._tensors.dtensor import is_dtensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_SHORTEST_POLL_SECONDS = 50e-6
_LONGEST_POLL_SECONDS = 2e-3


def _groups_of(tensors: Iterable[Any], world_size: int) -> list[ProcessGroup]:
    """Groups that, one after another, reach all ranks of the largest mesh among the DTensors."""
    sharded_dims: dict[Any, set[int]] = {}
    for tensor in filter(is_dtensor, tensors):
        cuts = (dim for dim, each in enumerate(tensor.placements) if not each.is_replicate())
        sharded_dims.setdefault(tensor.device_mesh, set()).update(cuts)
    meshes = [mesh for mesh in sharded_dims if mesh.get_coordinate() is not None]
    if not meshes:
        return []
    mesh = max(meshes, key=lambda each: each.size())
    distributed = sys.modules["torch.distributed"]
    if mesh.size() == distributed.get_world_size() <= world_size:
        return [distributed.group.WORLD]
    # Replicas that are no ranks of the share would never join in.
    dims = range(mesh.ndim) if mesh.size() <= world_size else sorted(sharded_dims[mesh])
    if (ranks := math.prod(mesh.size(dim) for dim in dims)) > world_size:
        raise InvalidArgument(
            f"DTensors are spread over {ranks} ranks, not world_size={world_size}"
        )
    return [mesh.get_group(dim) for dim in dims if mesh.size(dim) > 1]


class AllReduceMax:
    """Over the `group` that was given, or else over the mesh of the first DTensors that it sees."""

    def __init__(self, group: Any, world_size: int) -> None:
        self._world_size = world_size
        self._groups = [] if group is None else [process_group(group)]
        if self._groups and (size := self._groups[0].size()) > world_size:
            raise InvalidArgument(f"the group has {size} ranks, but world_size is {world_size}")

    def find_groups(self, tensors: Iterable[Any]) -> None:
        if not self._groups and self._world_size > 1:
            self._groups = _groups_of(tensors, self._world_size)

    def __call__(self, numbers: bytearray) -> None:
        for group in self._groups:
            try:
                _all_reduce(numbers, group)
            except RuntimeError as error:
                raise PeerLost(f"the group could not exchange block maxima: {error}") from error


def _all_reduce(numbers: bytearray, group: ProcessGroup) -> None:
    import torch

    on_host = torch.frombuffer(numbers, dtype=torch.int32)
    moved = on_host.to(collective_device(group))
    work = torch.distributed.all_reduce(moved, torch.distributed.ReduceOp.MAX, group, async_op=True)
    # Unlike wait(), this lets Ctrl-C through.
    pause = _SHORTEST_POLL_SECONDS
    while not work.is_completed():
        time.sleep(pause)
        pause = min(1.2 * pause, _LONGEST_POLL_SECONDS)
    work.wait()
    on_host.copy_(moved)
