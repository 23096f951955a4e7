"""Starts a store for the ranks of a job that torchrun, or the like, has launched."""

import asyncio
import json
import os
from dataclasses import dataclass
from datetime import timedelta

from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from shardwire.integrations.torchstore import _stores
from shardwire.integrations.torchstore._connection import Contact
from shardwire.integrations.torchstore._strategies import (
    HostStrategy,
    LocalRankStrategy,
    TorchStoreStrategy,
)

__all__ = ["SPMDEnv", "initialize"]


@dataclass(frozen=True)
class SPMDEnv:
    """This rank's place in its job, and where the ranks meet."""

    rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    master_addr: str
    master_port: int

    @property
    def num_hosts(self) -> int:
        """How many hosts the job has."""
        return self.world_size // self.local_world_size

    @property
    def group_rank(self) -> int:
        """The number of this rank's host."""
        return self.rank // self.local_world_size

    @classmethod
    def from_env(
        cls, *, master_addr: str | None = None, master_port: int | None = None
    ) -> "SPMDEnv":
        """Reads torchrun's variables. An argument counts only if its variable is not set."""

        def read(name: str, default: object = None) -> str:
            if (value := os.environ.get(name, default)) is None:
                raise RuntimeError(f"the variable {name} is not set; start the job with torchrun")
            return str(value)

        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
        rank, local_rank, size, local_size = (int(read(name)) for name in names)
        if local_size < 1 or size % local_size:
            raise ValueError(f"WORLD_SIZE {size} is no multiple of LOCAL_WORLD_SIZE {local_size}")
        host, port = read("MASTER_ADDR", master_addr), int(read("MASTER_PORT", master_port))
        return cls(rank, local_rank, size, local_size, host, port)


# Kept until exit, since rank 0 may be the server, and another rank may be slow to read.
_meeting_points: dict[SPMDEnv, Store] = {}


def _meet(store_name: str, env: SPMDEnv, timeout: timedelta) -> None:
    _stores.refuse_twice(store_name)
    if env not in _meeting_points:
        host = f"[{env.master_addr}]" if ":" in env.master_addr else env.master_addr
        url = f"tcp://{host}:{env.master_port}"
        _meeting_points[env] = next(rendezvous(url, env.rank, env.world_size, timeout=timeout))[0]
    # torchrun keeps its store across restarts, and a job may initialize a name many times.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    board = PrefixStore(f"shardwire/torchstore/{attempt}/{store_name}", _meeting_points[env])
    entry = f"contact/{board.add(f'rank/{env.rank}', 1)}"
    if env.rank == 0:
        client = _stores.start(store_name, _stores.EVERY_INTERFACE if env.num_hosts > 1 else None)
        board.set(entry, json.dumps(client._connection.contact))
    else:
        board.wait([entry], timeout)
        client = _stores.join(store_name, Contact(*json.loads(board.get(entry))))
        client._follows_for = timeout.total_seconds()
    # Or rank 0 might shut the store down before the last rank has joined.
    if board.add(f"{entry}/joined", 1) == env.world_size:
        board.set(f"{entry}/complete", "")
    if env.rank == 0:
        board.wait([f"{entry}/complete"], timeout)


async def initialize(
    strategy: TorchStoreStrategy | None = None,
    store_name: str = _stores.DEFAULT_NAME,
    *,
    env: SPMDEnv | None = None,
    rendezvous_timeout: timedelta = timedelta(seconds=120),
    transport: str = "ipc",
    monarch_port: int = 26600,
) -> None:
    """Starts a store on rank 0, and joins the other ranks to it. Every rank calls this.

    It needs no process group. The store listens on loopback if the job has one host, and otherwise
    on every IPv4 interface. `transport` and `monarch_port` are Monarch's, and have no effect.
    """
    if not isinstance(strategy, HostStrategy | LocalRankStrategy):
        raise RuntimeError("an SPMD store needs a HostStrategy or a LocalRankStrategy")
    await asyncio.to_thread(_meet, store_name, env or SPMDEnv.from_env(), rendezvous_timeout)
