"""The bytes that every engine reads, and what an engine must offer to take part."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.uint16]
"""The bits of bf16 values."""
Read = Callable[[], object]

SOURCES = 2
ROWS, COLUMNS = 2048, 768
SHARD_ROWS = ROWS // SOURCES


@dataclass(frozen=True)
class Case:
    """The reader wants the first `columns` of `tensors` tensors, whose rows two sources share."""

    name: str
    tensors: int
    columns: int

    @property
    def useful_bytes(self) -> int:
        return self.tensors * ROWS * self.columns * 2


CASES = (Case("contiguous", 64, COLUMNS), Case("moe", 128, COLUMNS // 4))


def random_bits(count: int) -> Array:
    return np.random.SFC64(1).random_raw(-(-count // 4)).view(np.uint16)[:count]


def rows_of(source: int) -> slice:
    return slice(source * SHARD_ROWS, (source + 1) * SHARD_ROWS)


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
    source: Callable[[Array, Sequence[Any]], Source]
    """Takes a [tensors, SHARD_ROWS, COLUMNS] shard, and the addresses of the earlier sources."""
    reader: Callable[[Array, Sequence[Any]], Reader]
    """Takes the memory that all destinations lie in, and the sources' addresses."""
    environment: Mapping[str, str] = field(default_factory=dict)
    polls: bool = False
    """Whether it uses processors while idle, and so must be stopped during the others' turns."""
