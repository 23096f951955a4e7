"""Reads a DTensor as a local tensor and the slice that it holds."""

from __future__ import annotations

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
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    # Not to_local(), which goes through autograd and may give a new view each time.
    local = tensor._local_tensor
    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local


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


def held_slice(tensor: DTensor) -> MeshSlice | None:
    """None on a rank that lies outside the mesh, and so holds nothing."""
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return None
    axes = _sharding_order(tensor)
    mesh = tensor.device_mesh.shape
    return MeshSlice(
        mesh=[mesh[axis] for axis in axes],
        placements=[tensor.placements[axis] for axis in axes],
        coordinate=[coordinate[axis] for axis in axes],
    )
