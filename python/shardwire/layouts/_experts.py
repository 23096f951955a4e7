"""Experts stacked along a tensor's first dim."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from shardwire._arguments import Shape, integers
from shardwire._errors import InvalidArgument
from shardwire._parts import Part, Parts, list_parts
from shardwire._slices import Slice
from shardwire.layouts._ranges import replaced, shape_of


def _consecutive(expert_ids: Shape) -> Iterator[tuple[int, int]]:
    """The [start, stop) of each stretch of positions over which the ids count up."""
    positions = range(len(expert_ids))
    for _, group in itertools.groupby(positions, lambda position: expert_ids[position] - position):
        stretch = list(group)
        yield stretch[0], stretch[-1] + 1


def _by_global_id(part: Part, expert_ids: Shape, num_experts: int) -> Iterator[Part]:
    shape = shape_of(part.key, part.tensor, 0)
    box = Slice([0] * len(shape), shape) if part.slice is None else part.slice
    if not isinstance(box, Slice) or shape[0] != len(expert_ids):
        raise InvalidArgument(
            f"'{part.key}' must be a box with {len(expert_ids)} experts in dim 0; "
            f"it is {box} with shape {shape}"
        )
    whole = tuple(part.global_shape or shape)
    if "{}" in part.key:
        for position, expert in enumerate(expert_ids):
            yield dataclasses.replace(
                part,
                key=part.key.replace("{}", str(expert)),
                tensor=part.tensor[position, ...],
                slice=Slice(box.offsets[1:], shape[1:]),
                global_shape=whole[1:],
            )
        return
    for start, stop in _consecutive(expert_ids):
        yield dataclasses.replace(
            part,
            tensor=part.tensor[start:stop],
            slice=Slice(replaced(box.offsets, 0, expert_ids[start]), (stop - start, *shape[1:])),
            global_shape=replaced(whole, 0, num_experts),
        )


def stacked_experts(parts: Parts, *, expert_ids: Iterable[int], num_experts: int) -> list[Part]:
    """Parts whose first dim holds the experts with these global ids, in this order.

    A key with "{}" in it stands for one key per expert; any other is the stack of all experts.
    `parts` is a dict of tensors, or what another helper made of their later dims.
    """
    ids = integers(expert_ids, "expert_ids")
    for expert in ids:
        if not 0 <= expert < num_experts:
            raise InvalidArgument(f"there is no expert {expert} among {num_experts}")
    return [piece for part in list_parts(parts) for piece in _by_global_id(part, ids, num_experts)]
