"""Times 2 trainers and 16 workers over rate-limited links, with and without fan-out."""

import argparse
import sys
import time
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import shardwire as sw
from links import REGISTRY, ask, isolate, start_host

SHAPE = (512, 256)
TRAINERS = 2
WORKERS = 16
# A worker's layout as (ranks, dim), by its number.
LAYOUTS = {"equal": [(1, 0)], "mixed": [(1, 0), (2, 1), (4, 0), (4, 1)]}


def weights(key: int, version: int, ranks: int, dim: int, rank: int) -> Any:
    whole = np.arange(SHAPE[0] * SHAPE[1], dtype=np.int32).reshape(SHAPE) + 1000 * key + version
    return np.split(whole, ranks, dim)[rank].copy()


def parts_of(tensors: list[Any], ranks: int, dim: int, rank: int) -> list[sw.Part]:
    mine = sw.MeshSlice(mesh=(ranks,), placements=[f"S({dim})"], coordinate=(rank,))
    return [sw.Part(f"w{key:03}", tensor, mine, SHAPE) for key, tensor in enumerate(tensors)]


def train(pipe: Connection, rank: int, keys: int) -> None:
    tensors = [weights(key, 0, TRAINERS, 0, rank) for key in range(keys)]
    volume = sw.Volume(REGISTRY, transports=["tcp"])
    parts = parts_of(tensors, TRAINERS, 0, rank)
    share = volume.share("model", parts, rank=rank, world_size=TRAINERS, run="bench")
    while True:
        version = pipe.recv()
        with share.update(version):
            for key, tensor in enumerate(tensors):
                tensor[:] = weights(key, version, TRAINERS, 0, rank)
        pipe.send(volume.address)


def work(pipe: Connection, keys: int) -> None:
    client = sw.Client(REGISTRY, transports=["tcp"])
    while True:
        version, place, reshare = pipe.recv()
        tensors = [weights(key, 0, *place) for key in range(keys)]
        with client.subscribe("model", parts_of(tensors, *place), reshare=reshare) as subscription:
            pipe.send("ready")
            pipe.recv()
            report = subscription.pull(version=version)
            pipe.send((time.monotonic(), [(s.source, s.wire_bytes) for s in report.sources]))
            pipe.recv()
        pipe.send(all((t == weights(key, version, *place)).all() for key, t in enumerate(tensors)))


def sync(
    pipes: list[Connection], version: int, workers: int, layouts: str, reshare: bool
) -> tuple[float, int]:
    """The seconds until the last worker has the version, and the bytes that the trainers sent."""
    trainers = ask(pipes[:TRAINERS], version)
    pulling = pipes[TRAINERS : TRAINERS + workers]
    for number, pipe in enumerate(pulling):
        turn, kind = divmod(number, len(LAYOUTS[layouts]))
        ranks, dim = LAYOUTS[layouts][kind]
        pipe.send((version, (ranks, dim, turn % ranks), reshare))
        pipe.recv()
    start = time.monotonic()
    results = ask(pulling, "pull")
    if not all(ask(pulling, "check")):
        sys.exit("a worker has wrong weights")
    sent = sum(size for _, sources in results for source, size in sources if source in trainers)
    return max(end for end, _ in results) - start, sent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=int, default=100, help="of each link, each way")
    parser.add_argument("--tensors", type=int, default=64, help="of 512 KiB each")
    arguments = parser.parse_args()
    isolate()
    roles = [partial(train, rank=rank, keys=arguments.tensors) for rank in range(TRAINERS)]
    roles += [partial(work, keys=arguments.tensors)] * WORKERS
    pipes = [start_host(number, arguments.megabits, role) for number, role in enumerate(roles)]
    model_bytes = arguments.tensors * SHAPE[0] * SHAPE[1] * 4
    cases = [(1, "equal", False), (WORKERS, "equal", True), (WORKERS, "mixed", True)]
    with sw.Registry(listen=REGISTRY):
        for pipe in pipes:
            pipe.send("linked")
        print("workers  layouts  reshare  seconds  x alone  trainers sent")
        alone = 0.0
        for version, case in enumerate([*cases, (WORKERS, "equal", False)], 1):
            seconds, sent = sync(pipes, version, *case)
            alone = alone or seconds
            print(
                f"{case[0]:7}  {case[1]:7}  {case[2]!s:7}  {seconds:7.2f}  {seconds / alone:7.2f}"
                f"  {sent / model_bytes:.2f}x the model",
                flush=True,
            )


if __name__ == "__main__":
    main()
