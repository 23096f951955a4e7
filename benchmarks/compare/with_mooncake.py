"""Mooncake's transfer engine over TCP, with its connection pool on."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from compare.cases import Array, Entry, Read, Workload
from compare.flat import Addresses, FlatReader

# It refuses a batch that is longer than its queues.
BATCH = 1024
_BASE = {"MC_FORCE_TCP": "1", "MC_TCP_ENABLE_CONNECTION_POOL": "1", "MC_LOG_LEVEL": "ERROR"}
_LARGER = _BASE | {"MC_TCP_SLICE_SIZE": str(2 << 20)}
# A read spins until it ends. At idle priority, that takes nothing from the threads that work.
SETTINGS = {
    "default slices, idle waiting": (_BASE, os.SCHED_IDLE),
    "2 MiB slices, idle waiting": (_LARGER, os.SCHED_IDLE),
    "2 MiB slices": (_LARGER, os.SCHED_OTHER),
}


class Engine:
    def __init__(self, memories: Sequence[Array]) -> None:
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        check(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""), "initialize")
        for memory in memories:
            check(self.engine.register_memory(memory.ctypes.data, memory.nbytes), "register")


def check(status: int, action: str) -> None:
    if status != 0:
        raise RuntimeError(f"{action} returned {status}")


class _Source(Engine):
    def __init__(self, workload: Workload, rank: int, shard: Array, first: Any) -> None:
        super().__init__([shard])
        self._shard = shard

    def address(self) -> tuple[str, int]:
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self._shard.ctypes.data


class _Link:
    def __init__(self, engine: Any, policy: int, address: tuple[str, int]) -> None:
        self._engine = engine
        self._policy = policy
        self._peer, self._base = address

    def prepare(self, local: Addresses, offsets: Addresses, length: int) -> Read:
        batches = []
        for first in range(0, len(local), BATCH):
            to, remote = local[first : first + BATCH], self._base + offsets[first : first + BATCH]
            batches.append((to.tolist(), remote.tolist(), [length] * len(to)))

        def read() -> None:
            os.sched_setscheduler(0, self._policy, os.sched_param(0))
            for batch in batches:
                check(self._engine.batch_transfer_sync_read(self._peer, *batch), "a read")

        return read


def _connect(policy: int, addresses: Sequence[Any], memories: Sequence[Array]) -> list[_Link]:
    engine = Engine(memories).engine
    return [_Link(engine, policy, address) for address in addresses]


def entries() -> list[Entry]:
    return [
        Entry(
            "Mooncake",
            name,
            _Source,
            partial(FlatReader, partial(_connect, policy)),
            variables,
            polls=True,
        )
        for name, (variables, policy) in SETTINGS.items()
    ]
