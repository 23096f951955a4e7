"""How each engine makes one post, and the settings that it is tried with."""

import os
from functools import partial
from typing import Any

import numpy as np

import shardwire as sw
from compare import with_mooncake, with_nixl
from compare.latency import NOTIFICATION, POOL_BYTES, Case, Entry, Indices, Memory, Post


class _Shardwire:
    def __init__(self, transport: str, spin: float, memory: Memory, peer: bytes = b"") -> None:
        self._endpoint = sw.Endpoint(transports=transport, spin=spin)
        self._region = self._endpoint.register_memory(memory, writable=True)
        if peer:
            remote = self._endpoint.import_region(peer)
            self._queue = self._endpoint.prepare_queue(self._region, remote)

    def address(self) -> bytes:
        return self._region.descriptor()

    def notifications(self) -> int:
        return len(self._endpoint.notifications())

    def prepare(self, case: Case) -> Post:
        start, wait = self._queue.write if case.write else self._queue.read, self._queue.wait
        size = case.block_bytes

        def post_one(local: Indices, remote: Indices) -> None:
            start(0, 0, size, notify=NOTIFICATION)
            wait()

        def post_list(local: Indices, remote: Indices) -> None:
            start(local * size, remote * size, size, notify=NOTIFICATION)
            wait()

        return post_one if case.blocks == 1 else post_list


class _NixlOwner(with_nixl.Agent):
    def __init__(self, progress_delay: int, memory: Memory) -> None:
        super().__init__([memory.view(np.uint16)], progress_delay)
        self._base = memory.ctypes.data

    def address(self) -> tuple[bytes, int]:
        return self.agent.getLocalMD(), self._base

    def notifications(self) -> int:
        return sum(map(len, self.agent.getNotifs({}).values()))


class _NixlUser(with_nixl.Agent):
    """Lists of all blocks are prepared once, and each request picks from them, as vLLM's do."""

    def __init__(self, yields: bool, memory: Memory, address: tuple[bytes, int]) -> None:
        super().__init__([memory.view(np.uint16)], progress_delay=None)
        self._yields = yields
        peer = self.agent.loadRemoteMD(address[0])
        self._sides = (self.nixl.NIXL_INIT_AGENT, memory.ctypes.data), (peer, address[1])

    def prepare(self, case: Case) -> Post:
        nixl, agent, yields = self.nixl, self.agent, self._yields
        operation = nixl.NIXL_WRITE if case.write else nixl.NIXL_READ
        in_progress, success = nixl.NIXL_IN_PROG, nixl.NIXL_SUCCESS
        offsets = np.arange(0, POOL_BYTES, case.block_bytes)
        here, there = (
            agent.prepXferDlist(
                name,
                nixl.nixlXferDList(
                    nixl.DRAM_SEG, with_nixl.table(base + offsets, case.block_bytes, 0)
                ),
            )
            for name, base in self._sides
        )

        def request(local: Indices, remote: Indices) -> Any:
            return agent.makeXferReq(
                operation, here, local.astype(np.int32), there, remote.astype(np.int32)
            )

        prepared = request(np.zeros(1, np.int64), np.zeros(1, np.int64))

        def post_one(local: Indices, remote: Indices, handle: Any = prepared) -> None:
            status = agent.postXferReq(handle, NOTIFICATION)
            while status == in_progress:
                if yields:
                    os.sched_yield()
                status = agent.getXferStatus(handle)
            if status != success:
                raise RuntimeError(f"the transfer ended with {status}")

        def post_list(local: Indices, remote: Indices) -> None:
            handle = request(local, remote)
            post_one(local, remote, handle)
            agent.releaseXferReq(handle)

        return post_one if case.blocks == 1 else post_list


class _Mooncake(with_mooncake.Engine):
    """It sends no notification, which would take it a connection of its own for each."""

    def __init__(self, policy: int, memory: Memory, peer: Any = None) -> None:
        super().__init__([memory.view(np.uint16)])
        self._policy, self._base, self._peer = policy, memory.ctypes.data, peer

    def address(self) -> tuple[str, int]:
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self._base

    def notifications(self) -> None:
        return None

    def prepare(self, case: Case) -> Post:
        engine, size, (peer, base) = self.engine, case.block_bytes, self._peer
        move = engine.batch_transfer_sync_write if case.write else engine.batch_transfer_sync_read
        move_one = engine.transfer_sync_write if case.write else engine.transfer_sync_read
        os.sched_setscheduler(0, self._policy, os.sched_param(0))

        def post_one(local: Indices, remote: Indices) -> None:
            with_mooncake.check(move_one(peer, self._base, base, size), "a transfer")

        def post_list(local: Indices, remote: Indices) -> None:
            here, there = (self._base + local * size).tolist(), (base + remote * size).tolist()
            with_mooncake.check(move(peer, here, there, [size] * len(here)), "a transfer")

        return post_one if case.blocks == 1 else post_list


def entries(transport: str) -> list[Entry]:
    """`transport` is "local" or "tcp"."""
    found = []
    for engine, spin in (("shardwire", 0), ("shardwire", 1e-3), ("shardwire, sleeping", 0)):
        make = partial(_Shardwire, transport, spin)
        found.append(Entry(engine, f"spin={spin}", make, make))
    for segments, environment in with_nixl.environments(transport).items():
        for progress, delay, yields in (
            ("a sleeping owner", 100_000, True),
            ("a polling owner", 0, True),
            ("a polling owner, no yielding", 0, False),
        ):
            ends = partial(_NixlOwner, delay), partial(_NixlUser, yields)
            found.append(Entry("NIXL", f"{segments} segments, {progress}", *ends, environment))
    if transport == "tcp":
        for settings, (environment, policy) in with_mooncake.SETTINGS.items():
            end = partial(_Mooncake, policy)
            found.append(Entry("Mooncake", settings, end, end, environment))
    return found
