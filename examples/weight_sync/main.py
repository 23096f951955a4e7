"""Two ranks train a Hugging Face model under FSDP2; two tensor-parallel workers pull each step.

Run it on the CPU with:

    torchrun --standalone --nproc-per-node 4 examples/weight_sync/main.py
"""

import argparse
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import shardwire as sw
from checks import Checker, send_reference
from fused_llama import FusedLlama

TRAINERS = WORKERS = 2


def batch(vocab_size: int, seed: int) -> torch.Tensor:
    return torch.randint(vocab_size, (1, 16), generator=torch.Generator().manual_seed(seed))


def train(job: sw.Job, mesh: DeviceMesh, name: str, steps: int) -> Iterator[str]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    rank = mesh.get_local_rank()
    tokens = batch(model.config.vocab_size, seed=rank)

    with sw.Volume(job.address, token=job.token) as volume:
        weights = volume.share("policy", model, rank=rank, world_size=TRAINERS, run=job.run)
        for step in range(1, steps + 1):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            with weights.update(version=step):
                optimizer.step()
            optimizer.zero_grad()
            weights.wait_pulled(readers=WORKERS)

            yield f"step {step}: trainer {rank} has loss {loss.item():.3f}"
            send_reference(model, batch(model.config.vocab_size, seed=100 + step))


def serve(job: sw.Job, mesh: DeviceMesh, name: str, steps: int) -> Iterator[str]:
    config = AutoConfig.from_pretrained(name)
    rank, group = mesh.get_local_rank(), mesh.get_group()
    model = FusedLlama(config, group)
    checker = Checker(model)

    with sw.Client(job.address, token=job.token) as client:
        parts = sw.layouts.tensor_parallel(model, config, rank=rank, world_size=WORKERS)
        policy = client.subscribe("policy", parts)
        for step in range(1, steps + 1):
            report = policy.pull(min_version=step, group=group)

            yield (
                f"step {step}: worker {rank} pulled {report.wire_bytes / 2**20:.1f} MiB "
                f"in {report.transfer_seconds * 1e3:.0f} ms; {checker.compare_with_reference()}"
            )
        yield f"worker {rank}: {policy.explain()}"


def run(name: str, steps: int) -> Iterator[str]:
    """Runs this rank as a trainer or a worker, and yields the lines to print."""
    mesh = init_device_mesh("cpu", (2, TRAINERS), mesh_dim_names=("role", "rank"))
    role = train if mesh.get_local_rank("role") == 0 else serve
    with sw.bootstrap() as job:
        yield from role(job, mesh["rank"], name, steps)
        dist.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    if dist.get_world_size() != TRAINERS + WORKERS:
        parser.error(f"start {TRAINERS + WORKERS} ranks")
    for line in run(arguments.model, arguments.steps):
        print(f"{line}\n", end="", flush=True)  # One write, so that ranks do not interleave.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
