"""One worker of eight reads its columns from 64 trainers, each with a few rows of every tensor."""

import resource
from collections.abc import Iterator
from typing import Any

from compare.cases import COLUMNS, Case, Workload
from compare.flat import STRIDED
from compare.rows import MEMORIES, Row

CASE = Case("moe", 256, COLUMNS // 8)
WORKLOAD = Workload(64, (CASE,))
TRANSPORTS = {"shm": "local", "tcp": "tcp"}
"""shardwire's name for each."""


def measure() -> dict[str, Any]:
    from compare import race, with_nixl, with_shardwire

    # This process holds four descriptors for each worker, which is more than the usual 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    races = {}
    for transport, ours in TRANSPORTS.items():
        # NIXL's sources keep one block, which is its best: it then reads many shards as one range.
        peers = with_nixl.entries(transport, WORKLOAD.sources)
        races[transport] = race.race(with_shardwire.entries(ours, separate=True) + peers, WORKLOAD)
    not_run = {
        f"{entry} over {transport}": reason
        for transport, figures in races.items()
        for entry, reason in figures.pop("not_run").items()
    }
    sizes = {"sources": WORKLOAD.sources, "tensors": CASE.tensors, "run_bytes": CASE.columns * 2}
    return sizes | {"races": races, "not_run": not_run}


def rows(figures: dict[str, Any]) -> Iterator[Row]:
    for transport, race in figures["races"].items():
        rates = {engine: one["gb_per_s"] for engine, one in race["cases"][CASE.name].items()}
        strided = [trial["gb_per_s"] for trial in race["trials"] if trial["way"] == STRIDED]
        for peer, theirs in (
            ("NIXL's best", rates.get("NIXL")),
            ("NIXL's strided trial", max(strided, default=None)),
        ):
            for memory in MEMORIES:
                ours = rates.get(f"shardwire, {memory}")
                yield Row(f"{transport}, {memory} / {peer}", ours, theirs, "GB/s")
