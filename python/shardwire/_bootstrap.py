"""Starting a registry for the ranks of a torch.distributed job."""

import contextlib
import secrets
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from shardwire import _native
from shardwire._arguments import optional_text
from shardwire._errors import Error, InvalidArgument
from shardwire._group import process_group
from shardwire._lifetime import Closeable, is_exiting
from shardwire._registry import Registry

_DISCONNECT_SECONDS = 1.0
"""Time for the registry to notice the volumes and clients that have just closed."""


def _wait_until_idle(registry: Registry) -> bool:
    """Whether every volume and client has disconnected, after a short wait for them."""
    deadline = time.monotonic() + _DISCONNECT_SECONDS
    with contextlib.suppress(InvalidArgument):  # In a forked child, where closing does nothing.
        while registry.counters()["sessions"] > 0:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.02)
    return True


class _JobRegistry(Registry):
    """A registry that keeps serving while rank 0 exits, since other ranks may still need it."""

    def close(self) -> None:
        if is_exiting():
            # A failed script must not wait, and only a C exit handler is told the exit status.
            with contextlib.suppress(InvalidArgument):  # In a forked child.
                self._engine.close_at_process_exit(_native.DEFAULT_PATIENCE)
        else:
            super().close()


@dataclass(frozen=True, eq=False)
class Job(Closeable):
    """What every rank needs to make its Volume or Client and to `share`."""

    address: str
    token: str = field(repr=False)
    run: str
    """New at each start, so that a restarted job never combines with an old one."""
    rank: int
    world_size: int
    registry: Registry | None = field(repr=False)
    """On rank 0 only. At a clean exit it keeps serving while others use it, for at most 30 s."""

    def close(self) -> None:
        """On rank 0, stops the registry, unless it is in use: then it serves until exit."""
        if self.registry is not None and _wait_until_idle(self.registry):
            self.registry.close()

    def __exit__(self, *exception: object) -> None:
        if not isinstance(exception[1], SystemExit):  # On SystemExit it closes at exit.
            self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled copy, such as one sent to a worker, has no `registry`."""
        return Job, (self.address, self.token, self.run, self.rank, self.world_size, None)


def bootstrap(*, group: Any = None, listen: str | None = None, token: str | None = None) -> Job:
    """Starts a registry on rank 0, and tells the other ranks its address, the token and the run.

    Every rank of `group`, by default the whole job, calls this after `init_process_group`. Only
    rank 0's `listen` and `token` count. By default the registry listens on loopback if all ranks
    are on one host, and otherwise on every IPv4 interface.
    """
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_initialized():
        raise InvalidArgument("call torch.distributed.init_process_group() before bootstrap()")
    ranks = process_group(distributed.group.WORLD if group is None else group)
    hosts: list[int | None] = [None] * ranks.size()
    distributed.all_gather_object(hosts, _native.host_identity(), group=ranks)

    registry = None
    message: list[Any] = [None]
    if ranks.rank() == 0:
        everywhere = "0.0.0.0:0" if len(set(hosts)) > 1 else None
        try:
            token = _native.resolve_token(optional_text(token, "token"))
            registry = _JobRegistry(listen=listen or everywhere, token=token)
            message = [(registry.address, token, secrets.token_hex(16))]
        except Error as error:
            message = [type(error)(f"rank 0 cannot start the registry: {error}")]
    first = distributed.get_global_rank(ranks, 0)
    distributed.broadcast_object_list(message, src=first, group=ranks)
    if isinstance(message[0], Error):
        raise message[0]
    address, agreed_token, run = message[0]
    return Job(address, agreed_token, run, ranks.rank(), ranks.size(), registry)
