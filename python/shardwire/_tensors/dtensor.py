"""Reads a DTensor as a local tensor and the slice that it holds."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

from shardwire._errors import Unsupported
from shardwire._slices import MeshSlice

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_tensor(tensor: Any) -> Any:
    """This rank's memory of a DTensor. Anything else is returned as it is."""
    if not is_dtensor(tensor):
        return tensor
    # Not to_local(), which goes through autograd and may give a new view each time.
    local = tensor._local_tensor
    pending = sys.modules["torch.distributed._functional_collectives"].AsyncCollectiveTensor
    return local.wait() if isinstance(local, pending) else local


def _sharding_order(tensor: DTensor) -> list[int]:
    """The mesh dims, ordered so that those which shard one tensor dim do so from left to right."""
    axes = list(range(tensor.device_mesh.ndim))
    entries = getattr(tensor._spec, "shard_order", None) or ()
    if all(list(entry.mesh_dims) == sorted(entry.mesh_dims) for entry in entries):
        return axes
    if any(hasattr(placement, "split_factor") for placement in tensor.placements):
        raise Unsupported("a DTensor with _StridedShard cannot have a shard_order of its own")
    sharding = [axis for entry in entries for axis in entry.mesh_dims]
    return sharding + [axis for axis in axes if axis not in sharding]


@functools.lru_cache(maxsize=256)
def _mesh_slice(*axes: tuple[int, type, object, int]) -> MeshSlice:
    """A model has few layouts and many tensors. A placement may equal one of another class."""
    mesh, _, placements, coordinate = zip(*axes, strict=True)
    return MeshSlice(mesh, placements, coordinate)


def held_slice(tensor: DTensor) -> MeshSlice | None:
    """None on a rank that lies outside the mesh, and so holds nothing."""
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return None
    placements = tensor.placements
    axes = list(
        zip(tensor.device_mesh.shape, map(type, placements), placements, coordinate, strict=True)
    )
    return _mesh_slice(*(axes[axis] for axis in _sharding_order(tensor)))
