"""NIXL over its UCX backend, with prepared transfer handles."""

import os
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from compare.cases import SOURCES, Array, Entry, Read
from compare.flat import Addresses, FlatReader


class _Agent:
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


class _Source(_Agent):
    def __init__(self, progress_delay: int, shard: Array, earlier: Sequence[Any]) -> None:
        super().__init__([shard], progress_delay)
        self._shard = shard

    def address(self) -> tuple[bytes, int]:
        return self.agent.getLocalMD(), self._shard.ctypes.data


class _Link(_Agent):
    def __init__(self, address: tuple[bytes, int], memories: Sequence[Array]) -> None:
        super().__init__(memories, progress_delay=None)
        metadata, self._base = address
        self._peer = self.agent.loadRemoteMD(metadata)

    def _descriptors(self, addresses: Addresses, length: int) -> Any:
        table = np.zeros((len(addresses), 3), np.uint64)
        table[:, 0], table[:, 1] = addresses, length
        return self.nixl.nixlXferDList(self.nixl.DRAM_SEG, table)

    def prepare(self, local: Addresses, offsets: Addresses, length: int) -> Read:
        ends = self._descriptors(local, length), self._descriptors(self._base + offsets, length)
        handle = self.agent.createXferReq(self.nixl.NIXL_READ, *ends, self._peer, b"", [])

        def read() -> None:
            status = self.agent.postXferReq(handle, b"")
            while status == self.nixl.NIXL_IN_PROG:
                os.sched_yield()  # A source may need this processor.
                status = self.agent.getXferStatus(handle)
            if status != self.nixl.NIXL_SUCCESS:
                raise RuntimeError(f"the transfer ended with {status}")

        return read


def entries(transport: str) -> list[Entry]:
    if transport == "tcp":
        base = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
        larger = {"UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}
    else:
        base = {"UCX_TLS": "sm"}
        larger = {"UCX_SYSV_SEG_SIZE": "256k", "UCX_POSIX_SEG_SIZE": "256k"}
    delays = {"sleeping": 100_000}
    # Its default, but half as fast unless every polling thread has a processor to itself.
    if len(os.sched_getaffinity(0)) >= 2 * SOURCES:
        delays["polling"] = 0
    return [
        Entry(
            "NIXL",
            f"{segments} segments, {progress} sources",
            partial(_Source, delay),
            partial(FlatReader, _Link),
            {"NIXL_LOG_LEVEL": "ERROR", **base, **sizes},
            polls=True,
        )
        for segments, sizes in (("default", {}), ("256 KiB", larger))
        for progress, delay in delays.items()
    ]
