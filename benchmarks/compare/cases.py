"""The bytes that every engine reads, and what an engine must offer to take part."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.uint16]
"""The bits of bf16 values."""
Read = Callable[[], object]

ROWS, COLUMNS = 2048, 768
"""The down projection of an expert of Qwen3-30B-A3B."""


@dataclass(frozen=True)
class Case:
    """The reader wants the first `columns` of `tensors` tensors."""

    name: str
    tensors: int
    columns: int

    @property
    def useful_bytes(self) -> int:
        return self.tensors * ROWS * self.columns * 2


@dataclass(frozen=True)
class Workload:
    """Sources that share the rows of every tensor evenly, and the cases that are read from them."""

    sources: int
    cases: tuple[Case, ...]

    def __post_init__(self) -> None:
        if ROWS % self.sources:
            raise ValueError(f"{self.sources} sources cannot share {ROWS} rows evenly")

    @property
    def tensors(self) -> int:
        return max(case.tensors for case in self.cases)

    @property
    def shard_rows(self) -> int:
        return ROWS // self.sources

    def rows_of(self, source: int) -> slice:
        return slice(source * self.shard_rows, (source + 1) * self.shard_rows)


TWO_SOURCES = Workload(2, (Case("contiguous", 64, COLUMNS), Case("moe", 128, COLUMNS // 4)))


def random_bits(count: int) -> Array:
    return np.random.SFC64(1).random_raw(-(-count // 4)).view(np.uint16)[:count]


class Source(Protocol):
    def address(self) -> Any:
        """What a reader needs to read from it."""


class Reader(Protocol):
    def ways(self, case: Case) -> Sequence[str]:
        """The ways in which it could read the case."""

    def prepare(self, way: str, destination: Array) -> Read:
        """Does all that can be done ahead. `destination` is [tensors, ROWS, columns]."""


@dataclass(frozen=True)
class Entry:
    """An engine with one choice of settings. Its sources and its reader each get a process."""

    engine: str
    settings: str
    source: Callable[[Workload, int, Array, Any], Source]
    """Takes its rank, its [tensors, shard_rows, COLUMNS] shards, and rank 0's address or None."""
    reader: Callable[[Workload, Array, Sequence[Any]], Reader]
    """Takes the memory that all destinations lie in, and the sources' addresses."""
    environment: Mapping[str, str] = field(default_factory=dict)
    polls: bool = False
    """Whether it uses processors while idle, and so must be stopped during the others' turns."""
