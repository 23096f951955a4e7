"""Sends and receives over gloo. The sources take part, so they can slice before they send."""

import tempfile
import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from compare.cases import Array, Case, Entry, Read, Workload

ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo"}


def join_group(store: str, rank: int, size: int) -> None:
    torch.set_num_threads(1)  # The ranks already outnumber the processors that they copy with.
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)


def as_bf16(array: Array) -> torch.Tensor:
    return torch.from_numpy(array).view(torch.bfloat16)


class _Source:
    def __init__(self, workload: Workload, rank: int, shard: Array, first: str | None) -> None:
        self._reader = workload.sources  # The last rank.
        self._store = first or f"{tempfile.mkdtemp()}/store"
        threading.Thread(target=self._serve, args=(as_bf16(shard), rank)).start()

    def address(self) -> str:
        return self._store

    def _serve(self, shard: torch.Tensor, rank: int) -> None:
        join_group(self._store, rank, self._reader + 1)
        request = torch.zeros(2, dtype=torch.int64)
        while True:
            try:
                dist.recv(request, self._reader)
            except RuntimeError:
                return  # The reader has ended.
            tensors, columns = request.tolist()
            sends = [
                dist.isend(one[:, :columns].contiguous(), self._reader) for one in shard[:tensors]
            ]
            _wait(sends)


def _wait(works: Sequence[Any]) -> None:
    for work in works:
        work.wait()


class _Reader:
    def __init__(self, workload: Workload, memory: Array, addresses: Sequence[str]) -> None:
        self._workload = workload
        join_group(addresses[0], workload.sources, workload.sources + 1)

    def ways(self, case: Case) -> Sequence[str]:
        return ["a message for each shard, sliced by its source"]

    def prepare(self, way: str, destination: Array) -> Read:
        request = torch.tensor([len(destination), destination.shape[2]])
        sources = range(self._workload.sources)
        pieces = [
            (tensor[self._workload.rows_of(source)], source)
            for tensor in as_bf16(destination)
            for source in sources
        ]

        def read() -> None:
            receives = [dist.irecv(piece, source) for piece, source in pieces]
            _wait([dist.isend(request, source) for source in sources] + receives)

        return read


def entries() -> list[Entry]:
    return [Entry("gloo", "default", _Source, _Reader, ENVIRONMENT)]
