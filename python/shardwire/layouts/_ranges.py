"""Ranges of indices, and the Parts that hold them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from shardwire._arguments import Shape
from shardwire._errors import InvalidArgument
from shardwire._parts import Part
from shardwire._slices import Slice
from shardwire._tensors.dtensor import is_dtensor


class Segment(NamedTuple):
    """A stretch of a tensor that holds the indices `held`, of the `size` that `key` has."""

    key: str
    held: range
    size: int


def check_rank(rank: int, world_size: int) -> None:
    if not 0 <= rank < world_size:
        raise InvalidArgument(f"rank {rank} is not among {world_size} ranks")


def chunk(size: int, *, rank: int, world_size: int) -> range:
    """The rank's chunk of `size` indices, as in `torch.chunk`: the last may be short or empty."""
    check_rank(rank, world_size)
    step = -(-size // world_size)
    return range(min(rank * step, size), min((rank + 1) * step, size))


def scaled(indices: range, factor: int) -> range:
    return range(indices.start * factor, indices.stop * factor)


def shape_of(key: str, tensor: Any, dim: int) -> Shape:
    """Refuses a tensor that cannot be split into views along `dim`."""
    # Indexing a DTensor may gather it into a copy.
    if is_dtensor(tensor):
        raise InvalidArgument(f"the tensor for '{key}' is a DTensor; give its to_local()")
    if not hasattr(tensor, "shape"):
        raise InvalidArgument(f"'{key}' needs a tensor or an array, not {type(tensor).__name__}")
    shape = tuple(tensor.shape)
    if not -len(shape) <= dim < len(shape):
        raise InvalidArgument(f"the tensor for '{key}' has shape {shape}, and so no dim {dim}")
    return shape


def replaced(numbers: Sequence[int], dim: int, number: int) -> Shape:
    changed = list(numbers)
    changed[dim] = number
    return tuple(changed)


def joined(tensor: Any, dim: int, segments: Sequence[Segment]) -> list[Part]:
    """The Parts of a tensor that holds the segments one after another along `dim`."""
    shape = shape_of(segments[0].key, tensor, dim)
    needed = sum(len(segment.held) for segment in segments)
    if shape[dim] != needed:
        keys = ", ".join(dict.fromkeys(f"'{segment.key}'" for segment in segments))
        raise InvalidArgument(
            f"this rank's part of {keys} takes {needed} in dim {dim}, "
            f"but the tensor has shape {shape}"
        )
    parts, start = [], 0
    for key, held, size in segments:
        view = tensor[(slice(None),) * (dim % len(shape)) + (slice(start, start + len(held)),)]
        box = Slice(replaced([0] * len(shape), dim, held.start), view.shape)
        parts.append(Part(key, view, box, replaced(shape, dim, size)))
        start += len(held)
    return parts
