"""Numbers the puts of DTensors, so that shards of different steps never form one tensor.

A put is no collective, so each rank counts its own puts of a key. It adds that count to a *base*,
a time that the ranks of the mesh agree on through their job's store. A later job has a higher base.
"""

import functools
import hashlib
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]
from torch.distributed.device_mesh import DeviceMesh

_MOST_LAG = 1000
"""Versions that are closer than this have the same base, as bases count nanoseconds."""
_MOST_KEYS = 2**17


@functools.lru_cache(maxsize=64)
def _ranks_of(mesh: DeviceMesh) -> str:
    return hashlib.sha256(str(sorted(mesh.mesh.flatten().tolist())).encode()).hexdigest()[:16]


@dataclass
class _MeshCounts:
    bases: list[int] = field(default_factory=list)
    base_index: Counter[str] = field(default_factory=Counter)
    puts: Counter[str] = field(default_factory=Counter)


class ShardVersions:
    """Those of one rank of one torch.distributed job, in one store."""

    def __init__(self, store_id: str) -> None:
        self.world = dist.group.WORLD
        job_store = dist.distributed_c10d._get_default_store()
        self._agreed = PrefixStore(f"shardwire/torchstore/{store_id}", job_store)
        self._by_ranks: dict[str, _MeshCounts] = defaultdict(_MeshCounts)

    def trim(self) -> None:
        """Between puts: starts anew on a mesh with many keys, as when each step has its own."""
        for ranks, counts in list(self._by_ranks.items()):
            if len(counts.puts) > _MOST_KEYS:
                del self._by_ranks[ranks]

    def next(self, key: str, mesh: DeviceMesh, newest: int) -> int | None:
        """The version for this put, given the newest that is known to be complete.

        None if replicas on other ranks have completed a later put, which makes this one needless.
        """
        ranks = _ranks_of(mesh)
        counts = self._by_ranks[ranks]
        while True:
            if counts.base_index[key] == len(counts.bases):
                counts.bases.append(self._new_base(ranks, newest))
            version = counts.bases[counts.base_index[key]] + counts.puts[key]
            if newest < version + _MOST_LAG:
                return version if newest <= version else None
            counts.base_index[key] += 1  # Another mesh has put the key since.

    def count(self, key: str, mesh: DeviceMesh) -> None:
        self._by_ranks[_ranks_of(mesh)].puts[key] += 1

    def _new_base(self, ranks: str, newest: int) -> int:
        # Counted in the job's store, which under torchrun outlives a process group.
        number = self._agreed.add(f"{ranks}/rank/{dist.get_rank()}", 1)
        proposal = max(time.time_ns(), newest + 1000 * _MOST_LAG)
        return int(self._agreed.compare_set(f"{ranks}/base/{number}", "", str(proposal)))
