"""Counts a trainer's steps with a fast worker, and again with one more on a slow link."""

import argparse
import sys
import time
from multiprocessing.connection import Connection

import numpy as np

import shardwire as sw
from links import REGISTRY, isolate, start_host

TENSORS = 16
SHAPE = (1024, 1024)
STEP_SECONDS = 0.2


def model() -> dict[str, np.ndarray[tuple[int, int], np.dtype[np.int32]]]:
    return {f"w{key}": np.zeros(SHAPE, np.int32) for key in range(TENSORS)}


def train(pipe: Connection) -> None:
    weights, version = model(), 0
    share = sw.Volume(REGISTRY, transports=["tcp"]).share("model", weights, copy=True, patience=1)
    while True:
        end, first = pipe.recv() + time.monotonic(), version
        while time.monotonic() < end:
            version += 1
            time.sleep(STEP_SECONDS)
            for tensor in weights.values():
                tensor.fill(version)
            share.publish(version)
        pipe.send(version - first)


def work(pipe: Connection) -> None:
    weights = model()
    policy = sw.Client(REGISTRY, transports=["tcp"]).subscribe("model", weights)
    while True:
        end, finished, revoked = pipe.recv() + time.monotonic(), 0, 0
        while time.monotonic() < end:
            try:
                version = policy.pull(newer=True, timeout=10).version
            except sw.VersionRevoked:
                revoked += 1
                continue
            except sw.Timeout:
                break
            if not all((tensor == version).all() for tensor in weights.values()):
                sys.exit("a worker has wrong weights")
            finished += 1
        pipe.send(f"{finished} pulls, {revoked} revoked")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=int, default=200, help="of the slow link")
    parser.add_argument("--seconds", type=float, default=10)
    arguments = parser.parse_args()
    isolate()
    hosts = [(0, train), (0, work), (arguments.megabits, work)]
    pipes = [start_host(number, *host) for number, host in enumerate(hosts)]
    with sw.Registry(listen=REGISTRY):
        for pipe in pipes:
            pipe.send("linked")
        for running in (pipes[:2], pipes):
            # The workers end first, so that none waits for a version that never comes.
            for pipe in running:
                pipe.send(arguments.seconds - (0 if pipe is pipes[0] else 2 * STEP_SECONDS))
            steps, *pulls = [pipe.recv() for pipe in running]
            workers = zip(("fast", "slow"), pulls, strict=False)
            print(f"{steps} steps;", "; ".join(f"{name} worker: {n}" for name, n in workers))


if __name__ == "__main__":
    main()
