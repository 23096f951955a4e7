"""The three ways to name a piece of a tensor."""

from collections.abc import Iterable
from dataclasses import dataclass

from shardwire import _native
from shardwire._arguments import Shape, integer, integers, text
from shardwire._errors import InvalidArgument


@dataclass(frozen=True)
class Slice:
    """A box: `shape[d]` indices from `offsets[d]` in each dim."""

    offsets: Shape
    shape: Shape

    def __init__(self, offsets: Iterable[int], shape: Iterable[int]) -> None:
        object.__setattr__(self, "offsets", integers(offsets, "offsets"))
        object.__setattr__(self, "shape", integers(shape, "shape"))


@dataclass(frozen=True)
class MeshSlice:
    """What the rank at `coordinate` holds when `placements` spread a tensor over `mesh`.

    A placement is "R", "S(DIM)", "SS(DIM,SPLIT_FACTOR)", or one of PyTorch's.
    """

    mesh: Shape
    placements: tuple[str, ...]
    coordinate: Shape

    def __init__(
        self, mesh: Iterable[int], placements: Iterable[object], coordinate: Iterable[int]
    ) -> None:
        if isinstance(placements, str) or not isinstance(placements, Iterable):
            raise InvalidArgument(f"placements must be a list, such as [{placements!r}]")
        object.__setattr__(self, "mesh", integers(mesh, "mesh"))
        object.__setattr__(self, "placements", tuple(map(_placement_name, placements)))
        object.__setattr__(self, "coordinate", integers(coordinate, "coordinate"))


@dataclass(frozen=True)
class FlatSlice:
    """Elements [start, stop) of the tensor flattened in row-major order."""

    start: int
    stop: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "start", integer(self.start, "start"))
        object.__setattr__(self, "stop", integer(self.stop, "stop"))


AnySlice = Slice | MeshSlice | FlatSlice
NativeSlice = _native.Whole | _native.Slice | _native.MeshSlice | _native.FlatSlice


def _placement_name(placement: object) -> str:
    if isinstance(placement, str):
        return _native.placement_name(text(placement, "a placement"))
    if isinstance(placement, type | int | None):
        raise InvalidArgument(
            f'{placement!r} is not a placement; write "R", "S(0)", Replicate() or Shard(0)'
        )
    # A subclass may shard in any way, and inherit a repr that hides it.
    kind = type(placement).__name__
    if kind in ("Replicate", "Shard", "_StridedShard", "Partial"):
        return _native.placement_name(repr(placement))
    raise InvalidArgument(
        f"unknown placement {kind}; redistribute to Replicate, Shard or _StridedShard first"
    )


def native_slice(slice: AnySlice | None) -> NativeSlice:
    match slice:
        case None:
            return _native.Whole()
        case Slice():
            return _native.Slice(slice.offsets, slice.shape)
        case MeshSlice():
            return _native.MeshSlice(slice.mesh, slice.placements, slice.coordinate)
        case FlatSlice():
            return _native.FlatSlice(slice.start, slice.stop)
    raise InvalidArgument(f"a slice must be a Slice, MeshSlice or FlatSlice, not {slice!r}")


def local_shape(slice: AnySlice | None, global_shape: Iterable[int]) -> Shape:
    """The shape of the tensor that holds `slice`: its boxes joined, or 1-D for a FlatSlice."""
    return tuple(_native.local_shape(native_slice(slice), integers(global_shape, "global_shape")))
