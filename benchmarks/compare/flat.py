"""Resharding with an engine that knows only lists of addresses, as NIXL and Mooncake do."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from compare.cases import COLUMNS, SHARD_ROWS, Array, Case, Read, rows_of

Addresses = NDArray[np.int64]

BY_ROW = "a descriptor for each row"
# Few at a time stay in the cache for the slicing, and many hide the round trips.
SHARDS_AT_ONCE = {f"whole shards, {count} at a time, then slicing": count for count in (1, 4, 32)}
ROW_BYTES = COLUMNS * 2
SHARD_BYTES = SHARD_ROWS * ROW_BYTES


class Link(Protocol):
    """A connection to one source, used by one thread at a time."""

    def prepare(self, local: Addresses, offsets: Addresses, length: int) -> Read:
        """A read of `length` bytes from each offset in the source's shard."""


class FlatReader:
    """Reads from all sources at once, each on a thread of its own."""

    def __init__(
        self,
        connect: Callable[[Any, Sequence[Array]], Link],
        memory: Array,
        addresses: Sequence[Any],
    ) -> None:
        shape = (max(SHARDS_AT_ONCE.values()), SHARD_ROWS, COLUMNS)
        self._staging = [np.ones(shape, np.uint16) for _ in addresses]
        self._links = [
            connect(address, [memory, staging])
            for address, staging in zip(addresses, self._staging, strict=True)
        ]
        self._threads = ThreadPoolExecutor(len(addresses))

    def ways(self, case: Case) -> Sequence[str]:
        if case.columns == COLUMNS:
            return ["a descriptor for each shard"]
        return [*SHARDS_AT_ONCE, BY_ROW]

    def prepare(self, way: str, destination: Array) -> Read:
        reads = [
            self._prepare_source(way, source, destination[:, rows_of(source)])
            for source in range(len(self._links))
        ]
        return lambda: list(self._threads.map(lambda read: read(), reads))

    def _prepare_source(self, way: str, source: int, wanted: Array) -> Read:
        link, staging = self._links[source], self._staging[source]
        tensors = np.arange(len(wanted))
        local = wanted.ctypes.data + tensors * wanted.strides[0]
        offsets = tensors * SHARD_BYTES
        if way == BY_ROW:
            rows = np.arange(SHARD_ROWS)
            return link.prepare(
                np.add.outer(local, rows * wanted.strides[1]).ravel(),
                np.add.outer(offsets, rows * ROW_BYTES).ravel(),
                wanted.strides[1],
            )
        if way not in SHARDS_AT_ONCE:
            return link.prepare(local, offsets, SHARD_BYTES)

        steps = []
        for first in range(0, len(wanted), SHARDS_AT_ONCE[way]):
            some = slice(first, first + SHARDS_AT_ONCE[way])
            count = len(offsets[some])
            read = link.prepare(staging.ctypes.data + offsets[:count], offsets[some], SHARD_BYTES)
            steps.append((read, wanted[some], staging[:count, :, : wanted.shape[2]]))

        def read_and_slice() -> None:
            for read, slices, staged in steps:
                read()
                np.copyto(slices, staged)

        return read_and_slice
