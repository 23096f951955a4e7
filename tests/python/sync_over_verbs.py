"""Syncs a real model over verbs, from two trainers to two workers of another layout.

Usage: sync_over_verbs.py CHECKPOINT. It needs RDMA devices, so `./dev test softroce` runs it. The
tensors are NumPy's, since the emulated guest takes over a minute to import torch.
"""

import multiprocessing
import sys
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import shardwire as sw

RANKS = 2
VERSIONS = (1, 2, 3)


def over_verbs(device_in_guest):
    """In the guest, trainers and workers are at the two ends of one cable."""
    in_guest = Path("/sys/class/net/roce1").exists()
    return {"transports": "verbs", "devices": device_in_guest if in_guest else None}


def step(tensor):
    """Changes every element. Emulated integer arithmetic is far quicker than floating point."""
    tensor.view(f"u{tensor.itemsize}")[...] += 1


def worker_dim(key, tensor):
    """As tensor parallelism cuts a layer. Norms and the other biases are replicated."""
    if any(name in key for name in ("query", "key", "value", "intermediate")):
        return 0
    return 1 if tensor.ndim == 2 else None


def cut(tensor, dim, rank):
    return tensor if dim is None else np.array_split(tensor, RANKS, dim)[rank]


def parts_of(model, tensors, dim_of, rank):
    parts = []
    for key, tensor in tensors.items():
        dim = dim_of(key, model[key])
        if dim is None:
            parts.append(sw.Part(key, tensor))
        else:
            size = model[key].shape[dim]
            parts += sw.layouts.sharded(
                key, tensor, dim=dim, rank=rank, world_size=RANKS, size=size
            )
    return parts


def train(model, address, rank, all_done):
    held = {key: cut(tensor, 0, rank).copy() for key, tensor in model.items()}
    parts = parts_of(model, held, lambda *_: 0, rank)
    with (
        sw.Volume(address, **over_verbs("rxe0")) as volume,
        volume.share("model", parts, rank=rank, world_size=RANKS) as share,
    ):
        for version in VERSIONS:
            with share.update(version):
                for tensor in held.values():
                    step(tensor)
            share.wait_pulled(readers=RANKS)
        all_done.wait()


def serve(model, address, rank, all_done):
    expected = {key: cut(t, worker_dim(key, t), rank).copy() for key, t in model.items()}
    held = {key: np.zeros_like(tensor) for key, tensor in expected.items()}
    with sw.Client(address, **over_verbs("rxe1")) as client:
        subscription = client.subscribe("model", parts_of(model, held, worker_dim, rank))
        for version in VERSIONS:
            report = subscription.pull(min_version=version)
            assert (report.version, report.transport) == (version, "verbs"), report
            assert report.useful_bytes == sum(tensor.nbytes for tensor in held.values()), report
            assert len({traffic.source for traffic in report.sources}) == RANKS, report
            for key, tensor in expected.items():
                step(tensor)
                assert held[key].tobytes() == tensor.tobytes(), f"version {version} of {key}"
            print(
                f"worker {rank} has version {version}: {len(held)} tensors, "
                f"{report.useful_bytes / 1e6:.1f} MB by {report.method} "
                f"in {report.transfer_seconds:.1f} s",
                flush=True,
            )
        all_done.wait()


def main(checkpoint):
    model = load_file(checkpoint)
    context = multiprocessing.get_context("fork")
    all_done = context.Barrier(2 * RANKS)
    with sw.Registry() as registry:
        processes = [
            context.Process(
                target=role, args=(model, registry.address, rank, all_done), daemon=True
            )
            for role in (train, serve)
            for rank in range(RANKS)
        ]
        for process in processes:
            process.start()
        running = {process.sentinel: process for process in processes}
        while running:
            for process in map(running.pop, wait(list(running))):
                process.join()
                assert process.exitcode == 0, f"a process ended with {process.exitcode}"


if __name__ == "__main__":
    main(sys.argv[1])
