"""Finds each engine's fastest settings and way to read a case, then times the engines in turn."""

import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from compare.cases import (
    CASES,
    COLUMNS,
    ROWS,
    SOURCES,
    Array,
    Case,
    Entry,
    Read,
    Source,
    random_bits,
    rows_of,
)
from compare.flat import BY_ROW
from compare.workers import Worker, WorkerFailed

ROUNDS = 7
# Row by row, a whole case can take a minute. This many tensors show whether that could win.
TRIAL_TENSORS_BY_ROW = 2


class _VerifyingReader:
    def __init__(self, entry: Entry, whole: Array, addresses: Sequence[Any]) -> None:
        self._whole = whole
        self._memory = np.ones(max(case.useful_bytes for case in CASES) // 2, np.uint16)
        self._reader = entry.reader(self._memory, addresses)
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


def _make_source(entry: Entry, whole: Array, earlier: Sequence[Any]) -> Source:
    return entry.source(whole[:, rows_of(len(earlier))].copy(), earlier)


class _Runner:
    """The processes of an entry."""

    def __init__(self, entry: Entry, whole: Array, stack: ExitStack) -> None:
        self.entry = entry
        self._workers: list[Worker] = []
        addresses: list[Any] = []
        for _ in range(SOURCES):
            source = Worker(partial(_make_source, entry, whole, addresses), entry.environment)
            self._workers.append(stack.enter_context(source))
            addresses.append(source.call("address"))
        reader = Worker(partial(_VerifyingReader, entry, whole, addresses), entry.environment)
        self._workers.append(stack.enter_context(reader))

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
        with self.turn() as reader:
            for case in CASES:
                for way in reader.call("ways", case):
                    tried = replace(case, tensors=TRIAL_TENSORS_BY_ROW) if way == BY_ROW else case
                    rate = max(reader.call("rate", tried, way) for _ in range(2))
                    found.append(
                        {"case": case.name, "engine": self.entry.engine, "way": way}
                        | {"settings": self.entry.settings, "tensors": tried.tensors}
                        | {"gb_per_s": rate}
                    )
        return found


def race(entries: Sequence[Entry]) -> dict[str, Any]:
    tensors = max(case.tensors for case in CASES)
    whole = random_bits(tensors * ROWS * COLUMNS).reshape(tensors, ROWS, COLUMNS)
    trials: list[dict[str, Any]] = []
    not_run = {}
    with ExitStack() as stack:
        runners = {}
        for entry in entries:
            processes = stack.enter_context(ExitStack())
            try:
                runner = runners[entry.engine, entry.settings] = _Runner(entry, whole, processes)
                trials += runner.trials()
            except WorkerFailed as failure:
                not_run[f"{entry.engine} ({entry.settings})"] = str(failure)
                processes.close()

        results: dict[str, dict[str, Any]] = {case.name: {} for case in CASES}
        for trial in sorted(trials, key=lambda trial: trial["gb_per_s"]):
            chosen = {"settings": trial["settings"], "way": trial["way"], "rounds": []}
            results[trial["case"]][trial["engine"]] = chosen
        for case in CASES:
            for _ in range(ROUNDS):
                for engine, result in results[case.name].items():
                    with runners[engine, result["settings"]].turn() as reader:
                        result["rounds"].append(reader.call("rate", case, result["way"]))
            for result in results[case.name].values():
                result["gb_per_s"] = median(result["rounds"])
    useful = {case.name: case.useful_bytes for case in CASES}
    return {"cases": results, "useful_bytes": useful, "trials": trials, "not_run": not_run}
