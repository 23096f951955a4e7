"""Stand-in tensors, which hold no values and remember where each element came from.

This module imports torch, and so is itself imported only when there is a model to trace.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardwire._arguments import Shape
from shardwire._checkpoints._blocks import (
    SAVED,
    Block,
    clip,
    permuted,
    replaced,
    reshaped,
    shifted,
    whole_block,
)
from shardwire._errors import Unsupported

_CPU = torch.device("cpu")


class StandIn(torch.Tensor):
    """Follows the operations that only move elements, and raises Unsupported for any other."""

    blocks: list[Block]
    sizes: Shape

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (operation := _OPERATIONS.get(func.overloadpacket.__name__)) is None:
            raise Unsupported(f"{func} computes new values")
        return operation(*args, **(kwargs or {}))


def _made_of(blocks: list[Block], shape: Shape, dtype: torch.dtype) -> StandIn:
    tensor = torch.Tensor._make_wrapper_subclass(StandIn, shape, dtype=dtype, device=_CPU)
    assert isinstance(tensor, StandIn)
    tensor.blocks, tensor.sizes = [] if 0 in shape else blocks, shape
    return tensor


def stand_in(key: str | None, shape: Shape, dtype: torch.dtype) -> StandIn:
    return _made_of([whole_block(key, shape)], shape, dtype)


def _same(tensor: StandIn, dtype: torch.dtype | None = None, **options: Any) -> StandIn:
    if dtype not in (None, tensor.dtype):
        raise Unsupported(f"{tensor.dtype} is cast to {dtype}")
    return _made_of(tensor.blocks, tensor.sizes, tensor.dtype)


def _slice(
    tensor: StandIn, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> StandIn:
    dim %= len(tensor.sizes)
    kept = range(tensor.sizes[dim])[start:end:step]
    if step != 1 and kept:
        return _cat([_slice(tensor, dim, at, at + 1) for at in kept], dim)
    blocks = [
        shifted(piece, dim, -kept.start)
        for block in tensor.blocks
        for piece in clip(block, SAVED, dim, kept.start, kept.stop)
    ]
    return _made_of(blocks, replaced(tensor.sizes, dim, len(kept)), tensor.dtype)


def _split_with_sizes(tensor: StandIn, sizes: Sequence[int], dim: int = 0) -> list[StandIn]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_slice(tensor, dim, start, stop) for start, stop in bounds]


def _split(tensor: StandIn, size: int, dim: int = 0) -> list[StandIn]:
    return [_slice(tensor, dim, at, at + size) for at in range(0, tensor.sizes[dim], size)]


def _permute(tensor: StandIn, dims: Sequence[int]) -> StandIn:
    order = [dim % len(tensor.sizes) for dim in dims]
    blocks = [permuted(block, order) for block in tensor.blocks]
    return _made_of(blocks, tuple(tensor.sizes[dim] for dim in order), tensor.dtype)


def _transpose(tensor: StandIn, first: int = 0, second: int = -1) -> StandIn:
    order = list(range(len(tensor.sizes)))
    order[first], order[second] = order[second], order[first]
    return _permute(tensor, order)


def _squeeze(tensor: StandIn, dims: int | Sequence[int] | None = None) -> StandIn:
    every = range(len(tensor.sizes))
    named = (
        every if dims is None else [every[d] for d in ([dims] if isinstance(dims, int) else dims)]
    )
    return _permute(tensor, [d for d in every if d not in named or tensor.sizes[d] != 1])


def _select(tensor: StandIn, dim: int, index: int) -> StandIn:
    index = range(tensor.sizes[dim])[index]
    return _squeeze(_slice(tensor, dim, index, index + 1), dim)


def _unbind(tensor: StandIn, dim: int = 0) -> list[StandIn]:
    return [_select(tensor, dim, index) for index in range(tensor.sizes[dim])]


def _view(tensor: StandIn, sizes: Sequence[int] | torch.dtype) -> StandIn:
    if isinstance(sizes, torch.dtype):
        return _same(tensor, sizes)
    shape = tuple(torch.empty(math.prod(tensor.sizes), device="meta").view(sizes).shape)
    blocks = [reshaped(block, tensor.sizes, shape) for block in tensor.blocks]
    return _made_of(blocks, shape, tensor.dtype)


def _unsqueeze(tensor: StandIn, dim: int) -> StandIn:
    dim %= len(tensor.sizes) + 1
    return _view(tensor, (*tensor.sizes[:dim], 1, *tensor.sizes[dim:]))


def _cat(tensors: Sequence[StandIn], dim: int = 0) -> StandIn:
    first = tensors[0]
    dim %= first.dim()
    blocks, length = [], 0
    for tensor in tensors:
        if not isinstance(tensor, StandIn) or tensor.dtype != first.dtype:
            raise Unsupported("tensors of different types are joined")
        if replaced(tensor.sizes, dim, 0) != replaced(first.sizes, dim, 0):
            raise Unsupported(f"the shapes {first.sizes} and {tensor.sizes} cannot be joined")
        blocks += [shifted(block, dim, length) for block in tensor.blocks]
        length += tensor.sizes[dim]
    return _made_of(blocks, replaced(first.sizes, dim, length), first.dtype)


def _stack(tensors: Sequence[StandIn], dim: int = 0) -> StandIn:
    return _cat([_unsqueeze(tensor, dim) for tensor in tensors], dim)


def _index(tensor: StandIn, indices: Sequence[torch.Tensor | None]) -> StandIn:
    *skipped, index = indices
    is_list = index is not None and index.dim() == 1 and index.dtype == torch.int64
    if index is None or not is_list or index.is_meta or any(each is not None for each in skipped):
        raise Unsupported("a tensor is indexed by more than a list")
    return _stack([_select(tensor, len(skipped), at) for at in index.tolist()], len(skipped))


def _new_zeros(
    tensor: StandIn, sizes: Sequence[int], dtype: torch.dtype | None = None, **options: Any
) -> StandIn:
    return stand_in(None, tuple(sizes), dtype or tensor.dtype)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("alias", "clone", "detach", "_to_copy"), _same),
    "_unsafe_view": _view,
    "cat": _cat,
    "index": _index,
    "new_zeros": _new_zeros,
    "permute": _permute,
    "select": _select,
    "slice": _slice,
    "split": _split,
    "split_with_sizes": _split_with_sizes,
    "squeeze": _squeeze,
    "stack": _stack,
    "t": _transpose,
    "transpose": _transpose,
    "unbind": _unbind,
    "unsqueeze": _unsqueeze,
    "view": _view,
}
