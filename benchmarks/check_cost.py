"""Times publish plus pull against another build of the package, such as one without the checks.

Usage: check_cost.py OTHER_SITE. Both builds run in turn, each in a trainer and a worker process.
"""

import multiprocessing
import os
import statistics
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

ROUNDS = 25
MODELS = ("270 MB", "18,432 small")
FORMS = ("dict", "module", "callable")


def shapes_of(model: str) -> list[tuple[int, ...]]:
    if model != MODELS[0]:
        return [(32, 64)] * 18432
    from compare.model_sync import MODEL

    return [weight.shape for weight in MODEL]


def serve(site: str | None, model: str, form: str, registry: str | None, pipe: Connection) -> None:
    """Times a pull of each version that it is sent, or a publish if `registry` is None."""
    if site is not None:
        sys.path.insert(0, site)
    import torch

    import shardwire as sw

    module = torch.nn.ParameterList(torch.randn(shape).bfloat16() for shape in shapes_of(model))
    tensors = dict(module.named_parameters())
    parts: Any = {"dict": tensors, "module": module, "callable": lambda: tensors}[form]
    if registry is None:
        address = sw.Registry().address
        share = sw.Volume(address).share("model", parts)
        pipe.send(address)
    else:
        policy = sw.Client(registry).subscribe("model", parts)
    while version := pipe.recv():
        start = time.perf_counter()
        if registry is None:
            share.publish(version)
        else:
            policy.pull(version=version)
        pipe.send(time.perf_counter() - start)


def launch(site: str | None, model: str, form: str, registry: str | None) -> Connection:
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    context.Process(target=serve, args=(site, model, form, registry, far), daemon=True).start()
    return near


def measure(other: str, model: str, form: str) -> tuple[list[float], list[float]]:
    """The seconds of each round, for the other build and for this one."""
    jobs = []
    for site in (other, None):
        trainer = launch(site, model, form, None)
        jobs.append((trainer, launch(site, model, form, trainer.recv())))
    times: tuple[list[float], list[float]] = ([], [])
    for version in range(1, ROUNDS + 3):
        for pipes, taken in zip(jobs, times, strict=True):
            taken.append(0)
            for pipe in pipes:
                pipe.send(version)
                taken[-1] += pipe.recv()
    for pipe in (pipe for pipes in jobs for pipe in pipes):
        pipe.send(0)
    return times[0][2:], times[1][2:]


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    print("model         given as  other ms  this ms  ratio (quartiles)")
    for model in MODELS:
        for form in FORMS:
            other, this = measure(sys.argv[1], model, form)
            low, middle, high = statistics.quantiles(
                b / a for a, b in zip(other, this, strict=True)
            )
            print(
                f"{model:12}  {form:8}  {1000 * statistics.median(other):8.1f}"
                f"  {1000 * statistics.median(this):7.1f}  {middle:.2f} ({low:.2f} to {high:.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
