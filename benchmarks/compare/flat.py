"""Resharding with an engine that knows only lists of addresses, as NIXL and Mooncake do."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from compare.cases import COLUMNS, Array, Case, Read, Workload

Addresses = NDArray[np.int64]

BY_ROW = "a descriptor for each row"
STRIDED = "a strided descriptor for each shard"
# Few shards at a time stay in the cache for the slicing, and many hide the round trips.
STAGED_BYTES = (384 << 10, 1536 << 10, 6 << 20, 48 << 20)
# More threads than processors keep more sources busy, but compete with those sources.
MOST_THREADS_PER_PROCESSOR = 4
ROW_BYTES = COLUMNS * 2


class Link(Protocol):
    """A connection to one source, used by one thread at a time."""

    def prepare(self, local: Addresses, offsets: Addresses, length: int) -> Read:
        """A read of `length` bytes from each offset in the source's shard."""


class StridedLink(Link, Protocol):
    def prepare_strided(
        self, local: Addresses, offsets: Addresses, length: int, stride: int, rows: int
    ) -> Read:
        """From each offset, `rows` runs that are `stride` bytes apart, which land side by side."""


AnyLink = TypeVar("AnyLink", bound=Link)


class FlatReader(Generic[AnyLink]):
    """Reads from groups of sources side by side, and from the sources of a group in turn."""

    def __init__(
        self,
        connect: Callable[[Sequence[Any], Sequence[Array]], Sequence[AnyLink]],
        workload: Workload,
        memory: Array,
        addresses: Sequence[Any],
    ) -> None:
        """`connect` takes the addresses of one group, and the memory to register."""
        self._workload = workload
        self._shard_bytes = workload.shard_rows * ROW_BYTES
        counts = [min(max(size // self._shard_bytes, 1), workload.tensors) for size in STAGED_BYTES]
        processors = len(os.sched_getaffinity(0))
        groups = min(workload.sources, MOST_THREADS_PER_PROCESSOR * processors)
        self._fewest_threads = min(groups, processors)
        self._pools = {size: ThreadPoolExecutor(size) for size in (self._fewest_threads, groups)}
        self._slicing = {
            f"whole shards, {count} at a time on {threads} threads, then slicing": (count, threads)
            for count in counts
            for threads in self._pools
        }
        shape = (max(counts), workload.shard_rows, COLUMNS)
        self._staging = [np.ones(shape, np.uint16) for _ in range(groups)]
        self._links: dict[int, AnyLink] = {}
        for group, staging in enumerate(self._staging):
            links = connect(addresses[group::groups], [memory, staging])
            self._links.update(zip(range(group, len(addresses), groups), links, strict=True))

    def ways(self, case: Case) -> Sequence[str]:
        if case.columns == COLUMNS:
            return ["a descriptor for each shard"]
        return [*self._slicing, BY_ROW]

    def prepare(self, way: str, destination: Array) -> Read:
        tensors = np.arange(len(destination))
        reads = []
        for source in range(len(self._links)):
            wanted = destination[:, self._workload.rows_of(source)]
            local = wanted.ctypes.data + tensors * wanted.strides[0]
            reads.append(
                self._prepare_source(way, source, wanted, local, tensors * self._shard_bytes)
            )
        groups = len(self._staging)
        pool = self._pools[self._slicing[way][1] if way in self._slicing else self._fewest_threads]

        def read_group(group: int) -> None:
            for read in reads[group::groups]:
                read()

        return lambda: list(pool.map(read_group, range(groups)))

    def _prepare_source(
        self, way: str, source: int, wanted: Array, local: Addresses, offsets: Addresses
    ) -> Read:
        """`local` and `offsets` say where each shard starts, in `wanted` and in the source."""
        link, staging = self._links[source], self._staging[source % len(self._staging)]
        if way == BY_ROW:
            rows = np.arange(wanted.shape[1])
            return link.prepare(
                np.add.outer(local, rows * wanted.strides[1]).ravel(),
                np.add.outer(offsets, rows * ROW_BYTES).ravel(),
                wanted.strides[1],
            )
        if way not in self._slicing:
            return link.prepare(local, offsets, self._shard_bytes)

        at_once, _ = self._slicing[way]
        steps = []
        for first in range(0, len(wanted), at_once):
            some = slice(first, first + at_once)
            count = len(offsets[some])
            staged_at = staging.ctypes.data + offsets[:count]
            read = link.prepare(staged_at, offsets[some], self._shard_bytes)
            steps.append((read, wanted[some], staging[:count, :, : wanted.shape[2]]))

        def read_and_slice() -> None:
            for read, slices, staged in steps:
                read()
                np.copyto(slices, staged)

        return read_and_slice


class StridedReader(FlatReader[StridedLink]):
    """Also tries strided descriptors."""

    def ways(self, case: Case) -> Sequence[str]:
        return [*super().ways(case), *([STRIDED] if case.columns < COLUMNS else [])]

    def _prepare_source(
        self, way: str, source: int, wanted: Array, local: Addresses, offsets: Addresses
    ) -> Read:
        if way != STRIDED:
            return super()._prepare_source(way, source, wanted, local, offsets)
        length, rows = wanted.strides[1], wanted.shape[1]
        return self._links[source].prepare_strided(local, offsets, length, ROW_BYTES, rows)
