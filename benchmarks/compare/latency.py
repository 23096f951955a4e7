"""The time of one post, from Python, for each engine at its fastest settings."""

import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from compare.rows import Figures, Row
from compare.workers import Worker, WorkerFailed

Memory = NDArray[np.uint8]
Indices = NDArray[np.int64]
Post = Callable[[Indices, Indices], object]
"""Moves the blocks with these local and remote numbers, notifies, and waits."""

BLOCK_BYTES = 32 << 10
POOL_BYTES = 2048 * BLOCK_BYTES
NOTIFICATION = b"request-0001"
ROUNDS = 5
TURN_SECONDS = 0.05
FEWEST_POSTS, MOST_POSTS = 3, 2000


@dataclass(frozen=True)
class Case:
    write: bool
    blocks: int
    block_bytes: int

    @property
    def name(self) -> str:
        count = f"{self.blocks} x " if self.blocks > 1 else ""
        return f"{'write' if self.write else 'read'} {count}{self.block_bytes >> 10} KiB"


SHAPES = ((1, 4 << 10), (1, 64 << 10), (1, 1 << 20), (64, BLOCK_BYTES), (1024, BLOCK_BYTES))
CASES = tuple(Case(write, *shape) for shape in SHAPES for write in (False, True))


class Owner(Protocol):
    def address(self) -> Any: ...

    def notifications(self) -> int | None:
        """Takes those that have come, and counts them. None if the engine sends none."""


class User(Protocol):
    def prepare(self, case: Case) -> Post:
        """Does all that can be done ahead. A single block is always the first at both ends."""


@dataclass(frozen=True)
class Entry:
    engine: str
    settings: str
    owner: Callable[[Memory], Owner]
    user: Callable[[Memory, Any], User]
    environment: Mapping[str, str] = field(default_factory=dict)


class _End:
    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self.memory = np.frombuffer(self._random.bytes(POOL_BYTES), np.uint8).copy()

    def blocks(self, case: Case, numbers: Indices) -> Memory:
        return self.memory.reshape(-1, case.block_bytes)[numbers]

    def fingerprint(self, case: Case, numbers: Indices) -> int:
        return hash(self.blocks(case, numbers).tobytes())

    def scribble(self) -> None:
        """Makes every block differ from the other end's again."""
        self.memory[:: 4 << 10] = self._random.integers(256, size=POOL_BYTES >> 12)
        self.memory[1 :: 4 << 10] = self._random.integers(256, size=POOL_BYTES >> 12)


class _OwnerEnd(_End):
    def __init__(self, entry: Entry) -> None:
        super().__init__(1)
        self._owner = entry.owner(self.memory)
        self.address = self._owner.address

    def expect_notifications(self, count: int) -> None:
        give_up = time.monotonic() + 10
        while count > 0 and (taken := self._owner.notifications()) is not None:
            count -= taken
            if time.monotonic() > give_up:
                raise RuntimeError(f"{count} notifications are missing")


class _UserEnd(_End):
    def __init__(self, entry: Entry, address: Any) -> None:
        super().__init__(2)
        self._user = entry.user(self.memory, address)
        self._prepared: dict[Case, Post] = {}

    def _draw(self, case: Case) -> Indices:
        if case.blocks == 1:
            return np.zeros(1, np.int64)
        return self._random.permutation(POOL_BYTES // case.block_bytes)[: case.blocks]

    def time(self, case: Case) -> tuple[list[float], Indices, int]:
        """Each post's seconds, the last one's remote blocks, and what those should hold."""
        if case not in self._prepared:
            self._prepared[case] = self._user.prepare(case)
        post, clock = self._prepared[case], time.perf_counter
        self.scribble()
        lists = [(self._draw(case), self._draw(case)) for _ in range(64)]
        seconds: list[float] = []
        end = clock() + TURN_SECONDS
        while len(seconds) <= FEWEST_POSTS or (len(seconds) < MOST_POSTS and clock() < end):
            local, remote = lists[len(seconds) % len(lists)]
            start = clock()
            post(local, remote)
            seconds.append(clock() - start)
        return seconds, remote, self.fingerprint(case, local)


class _Runner:
    """An entry's two processes, which are stopped between its turns."""

    def __init__(self, entry: Entry, stack: ExitStack) -> None:
        self._owner = stack.enter_context(Worker(partial(_OwnerEnd, entry), entry.environment))
        make_user = partial(_UserEnd, entry, self._owner.call("address"))
        self._user = stack.enter_context(Worker(make_user, entry.environment))

    @contextmanager
    def _turn(self) -> Iterator[None]:
        try:
            for worker in (self._owner, self._user):
                worker.send_signal(signal.SIGCONT)
            yield
        finally:
            for worker in (self._owner, self._user):
                worker.send_signal(signal.SIGSTOP)

    def time(self, case: Case) -> list[float]:
        with self._turn():
            seconds, remote, expected = self._user.call("time", case)
            self._owner.call("expect_notifications", len(seconds))
            if self._owner.call("fingerprint", case, remote) != expected:
                raise WorkerFailed(f"wrong bytes in {case.name}")
        return list(seconds[1:])  # The first wakes the engine up.


def race(entries: Sequence[Entry]) -> Figures:
    trials: dict[str, dict[str, dict[str, float]]] = {case.name: {} for case in CASES}
    cases: dict[str, Figures] = {}
    not_run = {}
    with ExitStack() as stack:
        runners = {}
        for entry in entries:
            try:
                runner = runners[entry.engine, entry.settings] = _Runner(entry, stack)
                medians = {case.name: float(np.median(runner.time(case))) for case in CASES}
            except WorkerFailed as failure:
                not_run[f"{entry.engine} ({entry.settings})"] = str(failure)
                continue
            for name, seconds in medians.items():
                trials[name].setdefault(entry.engine, {})[entry.settings] = seconds * 1e6
        for case in CASES:
            best: dict[tuple[str, str], list[float]] = {
                (engine, min(tried, key=tried.__getitem__)): []
                for engine, tried in trials[case.name].items()
            }
            for _ in range(ROUNDS):
                for chosen, samples in best.items():
                    samples += runners[chosen].time(case)
            cases[case.name] = {
                engine: {"settings": settings, "posts": len(samples)}
                | {f"p{rank}_us": np.percentile(samples, rank) * 1e6 for rank in (50, 99)}
                | {"gb_per_s": case.blocks * case.block_bytes / np.mean(samples) / 1e9}
                for (engine, settings), samples in best.items()
            }
    return {"cases": cases, "trials_p50_us": trials, "not_run": not_run}


def rows(peers: Sequence[str], figures: Figures) -> Iterator[Row]:
    for case in CASES:
        results = figures["cases"][case.name]
        for peer in peers:
            ours, theirs = results.get("shardwire", {}), results.get(peer, {})
            held = peer == "NIXL"
            if case.blocks > 1:
                rates = ours.get("gb_per_s"), theirs.get("gb_per_s")
                yield Row(f"{case.name} / {peer}", *rates, "GB/s", ">=" if held else None, 1.5)
                continue
            for rank in ("p50", "p99"):
                times = ours.get(f"{rank}_us"), theirs.get(f"{rank}_us")
                yield Row(f"{case.name}, {rank} / {peer}", *times, "us", "<=" if held else None)
