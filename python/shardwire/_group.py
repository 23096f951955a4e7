"""The collective by which the ranks of a torch.distributed group agree on a version."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shardwire._errors import Cancelled, InvalidArgument, PeerLost
from shardwire._lifetime import is_exiting

if TYPE_CHECKING:
    import torch

_FIRST_PAUSE = 50e-6
_LONGEST_PAUSE = 0.02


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


def _wait(work: Any) -> None:
    # Work.wait() alone would be deaf to Ctrl-C and hold up the interpreter's exit.
    pause = _FIRST_PAUSE
    while not work.is_completed():
        if is_exiting():
            raise Cancelled("the interpreter is exiting")
        time.sleep(pause)
        pause = min(pause * 1.5, _LONGEST_PAUSE)
    work.wait()


def all_gather_over(group: Any) -> Callable[[list[int]], list[int]]:
    ranks = process_group(group)
    # Chosen here, since the current device is per thread and the engine may call from its own.
    device = collective_device(ranks)
    import torch

    def all_gather(numbers: list[int]) -> list[int]:
        mine = torch.tensor(numbers, dtype=torch.int64, device=device)
        gathered = [torch.empty_like(mine) for _ in range(ranks.size())]
        try:
            _wait(torch.distributed.all_gather(gathered, mine, group=ranks, async_op=True))
        except RuntimeError as error:
            # Whether this was the vote after the writes is not known here.
            raise PeerLost(f"the group could not agree on a pull: {error}", partial=True) from error
        return torch.cat(gathered).tolist()

    return all_gather
