"""shardwire through its Python package. A read is a whole pull, leases included."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
from ml_dtypes import bfloat16

import shardwire as sw
from compare.cases import COLUMNS, ROWS, Array, Case, Entry, Read, Workload

ENGINES = {"volume": "shardwire, volume memory", "caller": "shardwire, caller's memory"}


def in_memory(array: Array, volume: sw.Volume, memory: str) -> Array:
    """The array, or a copy of it in volume memory."""
    if memory == "caller":
        return array
    copy: Array = volume.empty(array.shape, np.uint16)
    copy[...] = array
    return copy


def _parts(tensors: Iterable[Array], box: sw.Slice) -> list[sw.Part]:
    return [
        sw.Part(str(index), tensor.view(bfloat16), box, (ROWS, COLUMNS))
        for index, tensor in enumerate(tensors)
    ]


class _Source:
    def __init__(
        self,
        transport: str,
        memory: str,
        separate: bool,
        workload: Workload,
        rank: int,
        shard: Array,
        first: str | None,
    ) -> None:
        if first is None:
            self._registry = sw.Registry()
            first = self._registry.address
        self._address = first
        volume = sw.Volume(self._address, transports=[transport])
        box = sw.Slice((workload.rows_of(rank).start, 0), shard.shape[1:])
        if separate:
            parts = _parts((in_memory(one.copy(), volume, memory) for one in shard), box)
        else:
            parts = _parts(in_memory(shard, volume, memory), box)
        self._share = volume.share("model", parts, rank=rank, world_size=workload.sources)
        self._share.publish(1)

    def address(self) -> str:
        return self._address


class _Reader:
    def __init__(
        self, transport: str, workload: Workload, memory: Array, addresses: Sequence[str]
    ) -> None:
        self._client = sw.Client(addresses[0], transports=[transport])

    def ways(self, case: Case) -> Sequence[str]:
        return ["pull"]

    def prepare(self, way: str, destination: Array) -> Read:
        box = sw.Slice((0, 0), destination.shape[1:])
        subscription = self._client.subscribe("model", _parts(destination, box))
        return lambda: subscription.pull(whole=True)


def entries(transport: str, separate: bool = False) -> list[Entry]:
    """With `separate`, a source allocates each tensor by itself, and not all as one block."""
    return [
        Entry(
            engine,
            "default",
            partial(_Source, transport, memory, separate),
            partial(_Reader, transport),
        )
        for memory, engine in ENGINES.items()
    ]
