"""Tensors that have a shape and a history, but no values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch

from shardwire.layouts._tracing.geometry import Strided

Keys = frozenset[str]


class Origin(NamedTuple):
    """Says that some memory holds nothing but elements of `key`, and where each came from."""

    key: str
    clones: tuple[tuple[Strided, Strided], ...]
    """The layout of each clone on the way, and the view that it was made of. The last is first."""
    dtypes: tuple[torch.dtype, ...]
    """The key's type, then each that it was cast to."""

    def cast_to(self, dtype: torch.dtype) -> "Origin":
        return self if dtype == self.dtypes[-1] else self._replace(dtypes=(*self.dtypes, dtype))


@dataclass(eq=False)
class Content:
    """What the memory behind a stand-in and its views would hold."""

    keys: Keys
    """Those that it depends on."""
    recipe: int
    """A hash of how it was computed, to compare two runs of a loader."""
    origin: Origin | None
    cause: str
    """The operation that first made it more than a copy."""
    needs_values: Callable[[Keys, str], NoReturn]
    """Stops the loader, which cannot go on without the values."""


def strided(tensor: torch.Tensor) -> Strided:
    return Strided(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


class StandIn(torch.Tensor):
    """Looks like a tensor on a real device, since loaders treat those on "meta" differently."""

    twin: torch.Tensor
    """A tensor on "meta" with the same view, on which torch works out shapes and strides."""
    content: Content
    is_number: bool = False
    """It is what `item()` returned."""

    def __new__(cls, twin: torch.Tensor, device: torch.device, content: Content) -> "StandIn":
        made: StandIn = torch.Tensor._make_wrapper_subclass(
            cls, twin.shape, twin.stride(), twin.storage_offset(), dtype=twin.dtype, device=device
        )
        made.twin, made.content = twin, content
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        """The tracer takes every operation first, on each thread that it knows of."""
        found = [each for each in tensors_in((args, kwargs)) if isinstance(each, StandIn)]
        keys = Keys().union(*(each.content.keys for each in found))
        found[0].content.needs_values(keys, "uses it on a thread that began before the trace")

    def _read(self, *_: Any, **__: Any) -> NoReturn:
        self.content.needs_values(self.content.keys, "reads its values")

    # Each of these would otherwise reach for memory that is not there.
    __bool__ = __int__ = __index__ = __float__ = __complex__ = _read
    __array__ = __dlpack__ = __reduce_ex__ = __deepcopy__ = _read
    numpy = tolist = data_ptr = untyped_storage = storage = _read

    def __hash__(self) -> int:
        return self._read() if self.is_number else id(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<stand-in for {', '.join(sorted(self.content.keys))}: {list(self.shape)}>"

    def __format__(self, _: str) -> str:
        return repr(self)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return []


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        mapped = [map_tensors(function, each) for each in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    if isinstance(value, dict):
        return {name: map_tensors(function, each) for name, each in value.items()}
    return value
