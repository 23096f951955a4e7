"""Keeps the processes at work during faults, and makes the calls that must succeed afterwards."""

import asyncio
import collections
import itertools
import random

from child import Gone
from cluster import READERS, STAGERS, TRAINERS

HEALED_TIMEOUT = 45
PULL_TIMEOUTS = (0.1, 1, 1, 2, 2, 2, 3)
TAMPERING = {False: ("poison", "sleep", "flip", None), True: ("flip", "flip", "sleep", *[None] * 8)}
"""What a reader does to its weights before it reads, by whether it reshares them."""
KEY_TIMEOUT = 1
KEYS_IN_STOCK = 12
"""So that there are some to delete while their volume is away."""
PAUSE = 0.2
LONGEST_STEP = 1.5
"""After this, the trainers go on without one that is stuck."""


class Workload:
    def __init__(self, cluster, seed, oracle, tally, journal):
        self.healed = False
        self._cluster = cluster
        self._oracle = oracle
        self._tally = tally
        self._journal = journal
        self._dice = random.Random(seed)
        self._step = self._highest_step = 10
        self._updates = {}
        self._last_pulled = dict.fromkeys(READERS, 0)
        self._key_numbers = itertools.count(1)
        self._stock = collections.deque()
        self._workers = {cluster.address_of(name) for name in READERS if "reshare" in READERS[name]}

    def roll_back(self):
        """A new job repeats version numbers of the last, with other weights."""
        self._step -= 3

    async def run_episode(self):
        """Works until `healed` is set. Each process's next call must then succeed."""
        published = asyncio.ensure_future(self._train())
        stored = asyncio.ensure_future(self._keep())
        readers = (self._read(name, published) for name in READERS)
        await asyncio.gather(published, stored, self._clerk(stored), *readers)

    async def _call(self, name, method, timeout, *arguments, healed=False):
        """The outcome of a call that has succeeded, or else None."""
        child = self._cluster.children[name]
        arguments = arguments if timeout is None else (timeout, *arguments)
        try:
            outcome = await child.call(method, *arguments)
        except Gone:
            return None
        seconds = child.seconds_awake(outcome)
        result = repr(outcome.error) if outcome.error else outcome.value
        self._journal.note(name, f"{method}{arguments} took {seconds:.2f} s: {result}")
        self._tally.add_call(method, outcome, healed)
        self._oracle.check_call(name, method, outcome, healed)
        if timeout is not None:
            self._oracle.check_deadline(name, method, seconds, timeout)
        return None if outcome.error or outcome.complaint else outcome

    def _update(self, name):
        # The step is read when the call starts, by when a new job may have rolled it back.
        async def update():
            await self._call(name, "update", None, self._step)

        self._updates[name] = asyncio.ensure_future(update())
        return self._updates[name]

    async def _train(self):
        while not self.healed:
            self._step += 1
            self._highest_step = max(self._highest_step, self._step)
            for name in [name for name, update in self._updates.items() if update.done()]:
                self._updates.pop(name).result()
            if updates := [self._update(name) for name in TRAINERS if name not in self._updates]:
                await asyncio.wait(updates, timeout=LONGEST_STEP)
            await asyncio.sleep(PAUSE)
        # A version that no earlier job had. It stays, since a slow reader may rightly lose one.
        self._step = self._highest_step = self._highest_step + 1
        await asyncio.gather(*self._updates.values(), *map(self._update, TRAINERS))
        return self._step

    async def _stage_and_commit(self, name, timeout, wanted, healed):
        child = self._cluster.children[name]
        if not await self._call(name, "stage", timeout, wanted, healed=healed):
            return None
        if not healed:
            await asyncio.sleep(self._dice.uniform(0, PAUSE))
            if self._dice.random() < 0.1:  # The next call must cope with a version left staged.
                return None
        is_same = child is self._cluster.children[name]
        return await self._call(name, "commit", None, healed=healed) if is_same else None

    async def _pull(self, name, timeout, wanted, healed=False):
        if how := self._dice.choice(TAMPERING["reshare" in READERS[name]]):
            await self._call(name, "tamper", None, how, self._dice.getrandbits(32))
        child = self._cluster.children[name]
        if name in STAGERS and self._dice.random() < 0.75:
            outcome = await self._stage_and_commit(name, timeout, wanted, healed)
        else:
            outcome = await self._call(name, "pull", timeout, wanted, healed=healed)
        self._last_pulled[name] = outcome.value.version if outcome else 0
        if outcome:
            self._oracle.check_pulled(child, outcome.value, wanted)
            self._tally.add_pulled(outcome.value, self._workers)

    async def _read(self, name, published):
        while not self.healed:
            newer = {"min_version": self._last_pulled[name] + 1}
            wanted = self._dice.choice([{}, {}, newer, newer, newer, {"version": self._step + 1}])
            await self._pull(name, self._dice.choice(PULL_TIMEOUTS), wanted)
            await asyncio.sleep(self._dice.uniform(0, PAUSE))
        await self._pull(name, HEALED_TIMEOUT, {"min_version": await published}, healed=True)

    async def _keep(self):
        while not self.healed:
            if len(self._stock) < KEYS_IN_STOCK:
                number = next(self._key_numbers)
                if await self._call("keeper", "put", KEY_TIMEOUT, f"key/{number}", number):
                    self._stock.append(f"key/{number}")
            await asyncio.sleep(PAUSE)
        version = next(self._key_numbers)
        await self._call("keeper", "put", HEALED_TIMEOUT, "beacon", version, healed=True)
        return version

    async def _list(self, timeout, healed=False):
        if listed := await self._call("clerk", "keys", timeout, healed=healed):
            self._oracle.check_listed("clerk", listed.value)

    async def _clerk(self, stored):
        while not self.healed:
            if self._stock:
                await self._call("clerk", "get", KEY_TIMEOUT, self._stock[-1])
                if await self._call("clerk", "delete", KEY_TIMEOUT, self._stock[0]):
                    self._oracle.note_deleted(self._stock.popleft())
            await self._list(KEY_TIMEOUT)
            await asyncio.sleep(2 * PAUSE)
        # Once the beacon is there, the keeper has announced all that it is going to.
        await self._call("clerk", "wait", HEALED_TIMEOUT, "beacon", await stored, healed=True)
        await self._call("clerk", "get", HEALED_TIMEOUT, "beacon", healed=True)
        await self._list(HEALED_TIMEOUT, healed=True)
