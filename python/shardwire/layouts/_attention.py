"""Attention projections, which are sharded by head."""

from typing import Any

from shardwire._errors import InvalidArgument
from shardwire._parts import Part
from shardwire.layouts._ranges import Segment, check_rank, chunk, joined, scaled


def heads_of_rank(
    *, num_heads: int, num_kv_heads: int, rank: int, world_size: int
) -> tuple[range, range]:
    """The rank's query heads and KV heads.

    Query heads stay with their KV head. When ranks outnumber KV heads, neighbours share one and
    split its query heads.
    """
    check_rank(rank, world_size)
    if num_kv_heads < 1 or num_heads % num_kv_heads != 0:
        raise InvalidArgument(f"{num_heads} query heads do not form {num_kv_heads} equal groups")
    if world_size <= num_kv_heads:
        kv_heads = chunk(num_kv_heads, rank=rank, world_size=world_size)
        return scaled(kv_heads, num_heads // num_kv_heads), kv_heads
    if world_size % num_kv_heads != 0 or num_heads % world_size != 0:
        raise InvalidArgument(
            f"{world_size} ranks cannot share {num_heads} query heads and {num_kv_heads} KV heads"
        )
    kv_head = rank // (world_size // num_kv_heads)
    return chunk(num_heads, rank=rank, world_size=world_size), range(kv_head, kv_head + 1)


def fused_qkv(
    keys: tuple[str, str, str],
    tensor: Any,
    *,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    rank: int = 0,
    world_size: int = 1,
) -> list[Part]:
    """A weight or bias that holds the rank's query heads, then its keys, then its values."""
    q, k, v = keys
    heads, kv_heads = heads_of_rank(
        num_heads=num_heads, num_kv_heads=num_kv_heads, rank=rank, world_size=world_size
    )
    segments = [Segment(q, scaled(heads, head_dim), num_heads * head_dim)]
    segments += [
        Segment(key, scaled(kv_heads, head_dim), num_kv_heads * head_dim) for key in (k, v)
    ]
    return joined(tensor, 0, segments)


def grouped_qkv(
    keys: tuple[str, str, str],
    tensor: Any,
    *,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    rank: int = 0,
    world_size: int = 1,
) -> list[Part]:
    """Megatron's order: for each of the rank's KV heads, its query heads, its key, its value."""
    q, k, v = keys
    if num_kv_heads % max(world_size, 1) != 0:
        raise InvalidArgument(f"{world_size} ranks cannot share {num_kv_heads} whole query groups")
    _, kv_heads = heads_of_rank(
        num_heads=num_heads, num_kv_heads=num_kv_heads, rank=rank, world_size=world_size
    )
    rows_of_group = {q: num_heads // num_kv_heads * head_dim, k: head_dim, v: head_dim}
    segments = [
        Segment(key, scaled(range(group, group + 1), rows), num_kv_heads * rows)
        for group in kv_heads
        for key, rows in rows_of_group.items()
    ]
    return joined(tensor, 0, segments)
