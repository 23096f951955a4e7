"""Plays the episodes: inflicts each fault on the working cluster, and heals it."""

import asyncio
import contextlib
import signal
import time

from cluster import REGISTRIES, names

LONGEST_AIM = 0.5


class Director:
    def __init__(self, cluster, workload, oracle, tally, journal):
        self._cluster = cluster
        self._workload = workload
        self._oracle = oracle
        self._tally = tally
        self._journal = journal
        self._unhealed = 0

    async def start(self):
        for name in names(self._cluster.backend):
            self._cluster.start(name)
        await self.play([])
        await self.play([])  # So that even the shortest run on a busy machine reads a delta.

    async def play(self, episode):
        self._unhealed = len(episode)
        self._workload.healed = not episode
        await asyncio.gather(self._workload.run_episode(), *map(self._inflict, episode))
        for name, child in self._cluster.children.items():
            child.check_alive()
            if name not in REGISTRIES["etcd"]:
                self._oracle.check_growth(child)

    async def _inflict(self, fault):
        await asyncio.sleep(fault.delay)
        await self._aim(fault.victims[0])
        span = self._tally.fault_begins(fault)
        self._journal.note("FAULT", fault)
        async with getattr(self, f"_{fault.action}")(fault):
            await asyncio.sleep(fault.seconds)
        span[1] = time.monotonic()
        self._journal.note("HEALED", fault)
        self._unhealed -= 1
        self._workload.healed = self._unhealed == 0

    async def _aim(self, name):
        """Waits until the victim is some way into a call, if it makes calls."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._cluster.children[name].busy.wait(), LONGEST_AIM)
            await asyncio.sleep(0.03)

    @contextlib.asynccontextmanager
    async def _partition(self, fault):
        with self._cluster.network.dropping(fault.ways):
            yield

    @contextlib.asynccontextmanager
    async def _freeze(self, fault):
        with self._cluster.children[fault.victims[0]].frozen():
            yield

    @contextlib.asynccontextmanager
    async def _kill(self, fault):
        for name in fault.victims:
            self._cluster.children[name].kill()
        yield
        await self._restart(fault.victims)

    @contextlib.asynccontextmanager
    async def _close(self, fault):
        child = self._cluster.children[fault.victims[0]]
        if child.name in REGISTRIES["etcd"]:
            child.kill(signal.SIGTERM)
        else:
            await child.call("close")
        yield
        await self._restart(fault.victims)

    @contextlib.asynccontextmanager
    async def _replace(self, fault):
        """Kills the trainers, and starts a job with another layout from an earlier step."""
        async with self._kill(fault):
            self._cluster.begin_job()
            yield
            self._workload.roll_back()

    async def _restart(self, victims):
        for name in victims:
            await self._cluster.children[name].reap()
        for name in victims:
            self._cluster.start(name)
