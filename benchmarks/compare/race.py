"""Finds each engine's fastest settings and way to read a case, then times the engines in turn."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from compare.cases import (
    COLUMNS,
    ROWS,
    TWO_SOURCES,
    Array,
    Case,
    Entry,
    Read,
    Source,
    Workload,
    random_bits,
)
from compare.flat import BY_ROW, STRIDED
from compare.workers import Worker, WorkerFailed

ROUNDS = 7
# Row by row, a whole case can take a minute. So many rows of each source, in two tensors or more,
# show whether that could win. NIXL reads a strided descriptor row by row too.
TRIAL_ROWS = 512


class _VerifyingReader:
    def __init__(
        self, entry: Entry, workload: Workload, whole: Array, addresses: Sequence[Any]
    ) -> None:
        self._whole = whole
        self._memory = np.ones(max(case.useful_bytes for case in workload.cases) // 2, np.uint16)
        self._reader = entry.reader(workload, self._memory, addresses)
        self._prepared: dict[tuple[Case, str], Read] = {}

    def ways(self, case: Case) -> Sequence[str]:
        return self._reader.ways(case)

    def rate(self, case: Case, way: str) -> float:
        """The GB/s of one read."""
        expected = self._whole[: case.tensors, :, : case.columns]
        destination = self._memory[: expected.size].reshape(expected.shape)
        if (case, way) not in self._prepared:
            self._prepared[case, way] = self._reader.prepare(way, destination)
        destination.fill(0)
        start = time.perf_counter()
        self._prepared[case, way]()
        seconds = time.perf_counter() - start
        if not all(map(np.array_equal, destination, expected)):
            raise RuntimeError(f"wrong bytes in {case.name} with {way}")
        return case.useful_bytes / seconds / 1e9


def _make_source(entry: Entry, workload: Workload, whole: Array, rank: int, first: Any) -> Source:
    return entry.source(workload, rank, whole[:, workload.rows_of(rank)].copy(), first)


class _Runner:
    """The processes of an entry."""

    def __init__(self, entry: Entry, workload: Workload, whole: Array, stack: ExitStack) -> None:
        self.entry = entry
        self._workload = workload
        self._workers: list[Worker] = []

        def start(make: Callable[..., object], *arguments: object) -> Worker:
            worker = Worker(partial(make, entry, workload, whole, *arguments), entry.environment)
            self._workers.append(stack.enter_context(worker))
            return worker

        first = start(_make_source, 0, None).call("address")
        others = [start(_make_source, rank, first) for rank in range(1, workload.sources)]
        start(_VerifyingReader, [first, *(source.call("address") for source in others)])

    @contextmanager
    def turn(self) -> Iterator[Worker]:
        """Yields the reader. Processes that poll are stopped afterwards, to free the CPUs."""
        self._signal(signal.SIGCONT)
        try:
            yield self._workers[-1]
        finally:
            self._signal(signal.SIGSTOP)

    def _signal(self, number: int) -> None:
        for worker in self._workers if self.entry.polls else ():
            worker.send_signal(number)

    def trials(self) -> list[dict[str, Any]]:
        """The faster of two reads in each way."""
        found = []
        few = max(2, TRIAL_ROWS // self._workload.shard_rows)
        with self.turn() as reader:
            for case in self._workload.cases:
                for way in reader.call("ways", case):
                    by_row = way in (BY_ROW, STRIDED)
                    tried = replace(case, tensors=min(few, case.tensors)) if by_row else case
                    rate = max(reader.call("rate", tried, way) for _ in range(2))
                    found.append(
                        {"case": case.name, "engine": self.entry.engine, "way": way}
                        | {"settings": self.entry.settings, "tensors": tried.tensors}
                        | {"gb_per_s": rate}
                    )
        return found


def race(entries: Sequence[Entry], workload: Workload = TWO_SOURCES) -> dict[str, Any]:
    whole = random_bits(workload.tensors * ROWS * COLUMNS).reshape(-1, ROWS, COLUMNS)
    trials: list[dict[str, Any]] = []
    not_run = {}
    with ExitStack() as stack:
        runners = {}
        for entry in entries:
            processes = stack.enter_context(ExitStack())
            try:
                runner = runners[entry.engine, entry.settings] = _Runner(
                    entry, workload, whole, processes
                )
                trials += runner.trials()
            except WorkerFailed as failure:
                not_run[f"{entry.engine} ({entry.settings})"] = str(failure)
                processes.close()

        results: dict[str, dict[str, Any]] = {case.name: {} for case in workload.cases}
        for trial in sorted(trials, key=lambda trial: trial["gb_per_s"]):
            chosen = {"settings": trial["settings"], "way": trial["way"], "rounds": []}
            results[trial["case"]][trial["engine"]] = chosen
        for case in workload.cases:
            for _ in range(ROUNDS):
                for engine, result in results[case.name].items():
                    with runners[engine, result["settings"]].turn() as reader:
                        result["rounds"].append(reader.call("rate", case, result["way"]))
            for result in results[case.name].values():
                result["gb_per_s"] = median(result["rounds"])
    useful = {case.name: case.useful_bytes for case in workload.cases}
    return {"cases": results, "useful_bytes": useful, "trials": trials, "not_run": not_run}
