"""Finds the plain memory behind the tensors of DTensor, ShardedTensor, ZeRO-3 and torchao."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from shardwire._arguments import Shape
from shardwire._errors import InvalidArgument, Unsupported
from shardwire._slices import AnySlice, FlatSlice, Slice
from shardwire._tensors.dtensor import held_slice, is_dtensor, local_tensor
from shardwire._tensors.views import InnerView, is_lazy, is_plain, is_torch

if TYPE_CHECKING:
    import torch

_TRAINING_WRAPPERS = {
    "WeightWithDynamicFloat8CastTensor": "_tensor",
    "Float8TrainingWeightWrapperTensor": "_data",
    "MXFP8TrainingWeightWrapperTensor": "_data",
    "Int8MixedPrecisionTrainingLinearWeight": "_data",
    "BitNetTrainingLinearWeight": "_data",
}
"""torchao's wrappers that quantise only to compute, and the attribute that holds their values."""


class Shard(NamedTuple):
    tensor: Any
    slice: AnySlice | None


class Sharded(NamedTuple):
    """What this rank holds of a tensor that knows its own layout."""

    shape: Shape
    shards: list[Shard]


def plain_tensor(tensor: Any) -> Any:
    """The tensor inside a DTensor or a training wrapper. Anything else is returned as it is."""
    if is_plain(tensor):
        return tensor
    if isinstance(tensor, InnerView):
        return tensor.view
    local = local_tensor(tensor)
    attribute = _TRAINING_WRAPPERS.get(type(local).__name__)
    return local if attribute is None else getattr(local, attribute)


def clear_cached_scale(tensor: Any) -> None:
    """Clears the float8 scale that torchao may have computed from the values being replaced."""
    local = local_tensor(tensor.outer if isinstance(tensor, InnerView) else tensor)
    if type(local).__name__ == "WeightWithDynamicFloat8CastTensor":
        local._precomputed_scale = None


def storage_of(tensor: Any) -> torch.UntypedStorage | None:
    """None if the tensor has no torch storage. If that is an error, `view_of` raises it."""
    plain = tensor
    if not is_plain(plain):
        plain = plain_tensor(tensor)
        if not is_torch(plain) or is_lazy(plain) or is_sharded_tensor(plain):
            return None
    if plain.numel() == 0 or not sys.modules["torch"]._C._has_storage(plain):
        return None
    storage: torch.UntypedStorage = plain.untyped_storage()
    return storage


def storages_of(tensor: Any) -> list[torch.UntypedStorage]:
    """The storages of all of this rank's shards of the tensor."""
    tensors = [tensor]
    if is_zero3(tensor):
        tensors.append(tensor.ds_tensor)
    elif is_sharded_tensor(tensor):
        tensors = [shard.tensor for shard in tensor.local_shards()]
    return [storage for each in tensors if (storage := storage_of(each)) is not None]


def is_sharded_tensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed._shard.sharded_tensor.api")
    return module is not None and isinstance(tensor, module.ShardedTensorBase)


def is_zero3(tensor: Any) -> bool:
    return "ds_tensor" in getattr(tensor, "__dict__", ())


def _zero3_rank(parameter: Any, size: int) -> int:
    distributed = sys.modules["torch"].distributed
    group = getattr(parameter, "ds_process_group", None)
    rank, ranks = 0, 1
    if distributed.is_initialized() and (group is not None or size < parameter.ds_numel):
        rank, ranks = distributed.get_rank(group), distributed.get_world_size(group)
    if size != -(-parameter.ds_numel // ranks):
        raise Unsupported(
            f"its ZeRO-3 partition has {size} of {parameter.ds_numel} elements, which is not the "
            f"share of one of {ranks} ranks; is it offloaded to NVMe? Give Parts with FlatSlices"
        )
    return rank


def _zero3_shards(parameter: Any, writable: bool) -> Sharded:
    partition = parameter.ds_tensor
    if partition is None:  # Not partitioned yet.
        return Sharded(tuple(parameter.shape), [Shard(parameter.detach(), None)])
    if partition.dtype != parameter.dtype:
        raise Unsupported("its ZeRO-3 partition is quantised; gather it, and give the result")
    if writable and getattr(parameter, "ds_secondary_tensor", None) is not None:
        raise Unsupported("ZeRO++ keeps a second partition of it, which a read would not reach")
    shape, size = tuple(parameter.ds_shape), partition.numel()
    rank = _zero3_rank(parameter, size)
    start, stop = (min(each * size, math.prod(shape)) for each in (rank, rank + 1))
    shards = [Shard(partition.view(-1)[: stop - start], FlatSlice(start, stop))]
    # The next forward pass uses a copy that is still gathered, as small parameters always are.
    if writable and parameter.numel() > 0:
        gathered = Shard(parameter.detach(), None)
        is_inside = storage_of(partition) is storage_of(parameter)
        shards = [gathered] if is_inside else [*shards, gathered]
    return Sharded(shape, shards)


def own_layout(tensor: Any, *, writable: bool) -> Sharded | None:
    """The shards of a DTensor, ZeRO-3 parameter or ShardedTensor. None for any other tensor."""
    if is_dtensor(tensor):
        held = held_slice(tensor)
        return Sharded(tuple(tensor.shape), [] if held is None else [Shard(tensor, held)])
    if is_zero3(tensor):
        return _zero3_shards(tensor, writable)
    if is_sharded_tensor(tensor):
        shards = [
            Shard(shard.tensor, Slice(shard.metadata.shard_offsets, shard.metadata.shard_sizes))
            for shard in tensor.local_shards()
        ]
        return Sharded(tuple(tensor.size()), shards)
    return None


def refuse_placeholders(parts: list[Any]) -> None:
    """ZeRO-3 and FSDP1 leave an empty tensor in a parameter's place, which a state dict keeps."""
    empty = [
        part.key
        for part in parts
        if part.slice is None
        and (is_plain(part.tensor) or not (is_lazy(part.tensor) or is_sharded_tensor(part.tensor)))
        and not getattr(part.tensor, "is_nested", False)
        and getattr(part.tensor, "shape", None) == (0,)
        and not (is_zero3(part.tensor) or is_dtensor(part.tensor))
    ]
    weights = [key for key in empty if "weight" in key.rpartition(".")[2]]
    if weights or len(empty) == len(parts) > 1:
        raise InvalidArgument(
            f"'{(weights or empty)[0]}' is empty, like the placeholder of a parameter that ZeRO-3 "
            "or FSDP has sharded; give the module itself, and not its state_dict()"
        )
