"""NIXL over its UCX backend, with prepared transfer handles."""

import os
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch  # noqa: F401  # NIXL imports it, which would take seconds in each forked source.
from numpy.typing import NDArray

from compare.cases import TWO_SOURCES, Array, Entry, Read, Workload
from compare.flat import Addresses, StridedReader


class Agent:
    def __init__(self, memories: Sequence[Array], progress_delay: int | None) -> None:
        # The layer above these bindings cannot let a progress thread sleep.
        from nixl_cu13 import _bindings as nixl

        self.nixl = nixl
        config = nixl.nixlAgentConfig()
        config.useProgThread = progress_delay is not None
        config.pthrDelay = progress_delay or 0
        self.agent = nixl.nixlAgent(uuid.uuid4().hex, config)
        # Handling the failure of peers would rule out UCX's shared-memory transports.
        self.agent.createBackend("UCX", {"ucx_error_handling_mode": "none"})
        regions = [(memory.ctypes.data, memory.nbytes, 0, "") for memory in memories]
        self.agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, regions), [])


class _Source(Agent):
    def __init__(
        self, progress_delay: int, workload: Workload, rank: int, shard: Array, first: Any
    ) -> None:
        super().__init__([shard], progress_delay)
        self._shard = shard

    def address(self) -> tuple[bytes, int]:
        return self.agent.getLocalMD(), self._shard.ctypes.data


def table(addresses: Addresses, *fields: int) -> NDArray[np.uint64]:
    """Rows of address, length and device, and for strided descriptors of stride and count too."""
    rows = np.empty((len(addresses), 1 + len(fields)), np.uint64)
    rows[:, 0], rows[:, 1:] = addresses, fields
    return rows


class _Link:
    def __init__(self, reader: Agent, address: tuple[bytes, int]) -> None:
        self.nixl, self.agent = reader.nixl, reader.agent
        metadata, self._base = address
        self._peer = self.agent.loadRemoteMD(metadata)

    def prepare(self, local: Addresses, offsets: Addresses, length: int) -> Read:
        def side(agent: str | bytes, addresses: Addresses) -> int:
            descriptors = self.nixl.nixlXferDList(self.nixl.DRAM_SEG, table(addresses, length, 0))
            return int(self.agent.prepXferDlist(agent, descriptors))

        sides = side(self.nixl.NIXL_INIT_AGENT, local), side(self._peer, self._base + offsets)
        return self._request(*sides, len(local))

    def prepare_strided(
        self, local: Addresses, offsets: Addresses, length: int, stride: int, rows: int
    ) -> Read:
        def side(agent: str | bytes, addresses: Addresses, step: int) -> int:
            strided = table(addresses, length, 0, step, rows)
            return int(self.agent.prepXferDlist(agent, self.nixl.DRAM_SEG, strided))

        here = side(self.nixl.NIXL_INIT_AGENT, local, length)
        return self._request(
            here, side(self._peer, self._base + offsets, stride), len(local) * rows
        )

    def _request(self, local: int, remote: int, runs: int) -> Read:
        """Made from prepared lists, so that NIXL merges the runs that are adjacent at both ends."""
        every = np.arange(runs, dtype=np.int32)
        handle = self.agent.makeXferReq(self.nixl.NIXL_READ, local, every, remote, every)

        def read() -> None:
            status = self.agent.postXferReq(handle, b"")
            while status == self.nixl.NIXL_IN_PROG:
                os.sched_yield()  # A source may need this processor.
                status = self.agent.getXferStatus(handle)
            if status != self.nixl.NIXL_SUCCESS:
                raise RuntimeError(f"the transfer ended with {status}")

        return read


def _connect(addresses: Sequence[Any], memories: Sequence[Array]) -> list[_Link]:
    reader = Agent(memories, progress_delay=None)
    return [_Link(reader, address) for address in addresses]


def environments(transport: str) -> dict[str, dict[str, str]]:
    """By the size of their segments."""
    if transport == "tcp":
        base = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
        larger = {"UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}
    else:
        base = {"UCX_TLS": "sm"}
        larger = {"UCX_SYSV_SEG_SIZE": "256k", "UCX_POSIX_SEG_SIZE": "256k"}
    base |= {"NIXL_LOG_LEVEL": "ERROR", "NIXL_TELEMETRY_ENABLE": "no"}
    return {"default": base, "256 KiB": base | larger}


def entries(transport: str, sources: int = TWO_SOURCES.sources) -> list[Entry]:
    delays = {"sleeping": 100_000}
    # Its default, but half as fast unless every polling thread has a processor to itself.
    if len(os.sched_getaffinity(0)) >= 2 * sources:
        delays["polling"] = 0
    return [
        Entry(
            "NIXL",
            f"{segments} segments, {progress} sources",
            partial(_Source, delay),
            partial(StridedReader, _connect),
            environment,
            polls=True,
        )
        for segments, environment in environments(transport).items()
        for progress, delay in delays.items()
    ]
