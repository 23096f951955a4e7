"""Uses torch.distributed to identify a job, and to make its ranks pull the same version."""

from __future__ import annotations

import contextlib
import secrets
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from shardwire._errors import InvalidArgument, PeerLost

if TYPE_CHECKING:
    import torch


def process_group(group: Any) -> torch.distributed.ProcessGroup:
    """Takes a ProcessGroup or a DeviceMesh of one dim."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and isinstance(group, distributed.DeviceMesh):
        if group.ndim != 1:
            raise InvalidArgument(f"a mesh of {group.ndim} dims is no group; flatten it first")
        group = group.get_group()
    if distributed is None or not isinstance(group, distributed.ProcessGroup):
        raise InvalidArgument(f"group must be a ProcessGroup that this rank is in, not {group!r}")
    checked: torch.distributed.ProcessGroup = group
    return checked


def collective_device(group: torch.distributed.ProcessGroup) -> torch.device:
    """The CPU if one of the group's backends takes it; else the current device, as NCCL needs."""
    import torch

    backends = torch.distributed.get_backend_config(group)
    kinds = [pair.partition(":")[0] for pair in backends.split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    current = torch.get_device_module(kinds[0]).current_device
    return group.bound_device_id or torch.device(kinds[0], current())


AllGather = Callable[[list[int]], Callable[[], list[int] | None]]
"""Starts an all-gather, and returns a function to poll: None at first, then all ranks' numbers."""


def all_gather_over(group: Any) -> AllGather:
    ranks = process_group(group)
    # Chosen here, since the current device is per thread and the engine may call from its own.
    device = collective_device(ranks)
    import torch

    def start(numbers: list[int]) -> Callable[[], list[int] | None]:
        mine = torch.tensor(numbers, dtype=torch.int64, device=device)
        gathered = [torch.empty_like(mine) for _ in range(ranks.size())]
        with _as_peer_lost():
            work = torch.distributed.all_gather(gathered, mine, group=ranks, async_op=True)

        def result() -> list[int] | None:
            with _as_peer_lost():
                if not work.is_completed():
                    return None
                work.wait()
            return torch.cat(gathered).tolist()

        return result

    return start


@contextlib.contextmanager
def _as_peer_lost() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Ranks also gather after they have written, so the destinations may have changed.
        raise PeerLost(f"the group could not agree on a pull: {error}", partial=True) from error


def job_identity(world_size: int) -> str:
    """A random id that all ranks of this torch.distributed job share. It needs no collective.

    Empty if the ranks of a share of this size cannot all be in the job.
    """
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_initialized():
        return ""
    if not 1 < world_size <= distributed.get_world_size():
        return ""
    store = distributed.distributed_c10d._get_default_store()
    try:
        return str(store.compare_set("shardwire/job", "", secrets.token_hex(16)).decode())
    except RuntimeError as error:
        raise PeerLost(f"the job's store does not answer; pass run= instead: {error}") from error
