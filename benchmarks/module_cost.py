"""The CPU time that a module costs beyond a dict of the same tensors, in each publish and pull.

Usage: module_cost.py [MODEL...]. Each model has 18,432 weights. They are those of a mixture of
experts' Linear modules, or in "flat" they lie in 48 ParameterLists.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardwire as sw

LAYERS, EXPERTS, ROUNDS = 48, 128, 15
MODELS = ("plain", "flat", "checkpointed", "fsdp2", "hooked")


def expert() -> nn.Module:
    names = ("gate_proj", "up_proj", "down_proj")
    projections = {name: nn.Linear(32, 32, bias=False) for name in names}
    return nn.ModuleDict({**projections, "act_fn": nn.SiLU()})


def layer(model: str) -> nn.Module:
    if model == "flat":
        return nn.ParameterList(torch.rand(32, 32) for _ in range(3 * EXPERTS))
    experts = nn.ModuleList(expert() for _ in range(EXPERTS))
    block = nn.ModuleDict({"mlp": nn.ModuleDict({"experts": experts})})
    if model == "hooked":
        block.register_state_dict_post_hook(lambda *arguments: None)
    if model == "fsdp2":
        sharded = nn.Sequential(block)
        fully_shard(sharded, mesh=init_device_mesh("cpu", (1,)))
        return sharded
    return checkpoint_wrapper(block) if model == "checkpointed" else block


def cpu_ms(call: Callable[[], Any]) -> float:
    """Of this thread, which is the one that looks at the module."""
    start = time.thread_time()
    call()
    return 1000 * (time.thread_time() - start)


def measure(model: str, volume: sw.Volume, client: sw.Client) -> None:
    trainer, worker = (nn.Sequential(*(layer(model) for _ in range(LAYERS))) for _ in range(2))
    forms: dict[str, Any] = {
        "module": (trainer, worker),
        "dict": (dict(trainer.state_dict()), dict(worker.state_dict())),
    }
    jobs = {}
    for form, (source, destination) in forms.items():
        start = time.thread_time()
        share = volume.share(f"{model}-{form}", source)
        shared = time.thread_time()
        jobs[form] = share, client.subscribe(f"{model}-{form}", destination)
        first = f"share {shared - start:.2f} s, subscribe {time.thread_time() - shared:.2f} s"
        print(f"{model}: as a {form}, {first}")

    times: dict[str, list[float]] = {}
    for version in range(1, ROUNDS + 1):
        calls: dict[str, Callable[[], Any]] = {"state_dict": trainer.state_dict}
        for form, (share, subscription) in jobs.items():
            calls[f"publish {form}"] = partial(share.publish, version)
            calls[f"pull {form}"] = partial(subscription.pull, whole=True)
        for name, call in calls.items():
            times.setdefault(name, []).append(cpu_ms(call))
    median = {name: statistics.median(taken) for name, taken in times.items()}
    for side in ("publish", "pull"):
        of_dict, of_module = median[f"{side} dict"], median[f"{side} module"]
        print(
            f"{model}: {side} {of_dict:.1f} ms as a dict, {of_module:.1f} ms as a module: "
            f"{(of_module - of_dict) / median['state_dict']:.2f} of a state_dict() call "
            f"({median['state_dict']:.0f} ms) more",
            flush=True,
        )


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, sw.Registry() as registry:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
        for model in sys.argv[1:] or MODELS:
            with sw.Volume(registry.address) as volume, sw.Client(registry.address) as client:
                measure(model, volume, client)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
