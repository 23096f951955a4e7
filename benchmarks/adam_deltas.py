"""Syncs SmolLM2-135M over limited links after real Adam steps, whole and as deltas.

The trainer keeps float32 weights and publishes bfloat16. Each worker takes half of every matrix's
columns. The model must be in Hugging Face's cache, since the benchmark has no network.
"""

import argparse
import statistics
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwire as sw
from links import REGISTRY, ask, isolate, start_host

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEGABITS = (1000, 10000)
TEXT = Path(__file__).parent.parent / "LICENSE"
TOKENS_A_STEP = 128


def train(pipe: Connection) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, local_files_only=True)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, local_files_only=True)
    batches = tokenizer(TEXT.read_text(), return_tensors="pt").input_ids.split(TOKENS_A_STEP, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
    weights = dict(model.named_parameters())
    share = sw.Volume(REGISTRY, transports=["tcp"]).share(
        "model", weights, dtype=torch.bfloat16, delta=True
    )
    share.publish(0)
    pipe.send({key: tuple(weight.shape) for key, weight in weights.items()})
    while True:
        step = pipe.recv()
        before = [weight.detach().bfloat16() for weight in weights.values()]
        batch = batches[step % (len(batches) - 1)]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        start = time.perf_counter()
        share.publish(step)
        seconds = time.perf_counter() - start
        pairs = zip(before, weights.values(), strict=True)
        changed = sum(int((old != new.bfloat16()).sum()) for old, new in pairs)
        pipe.send((changed / sum(old.numel() for old in before), seconds))


def work(pipe: Connection) -> None:
    shapes = pipe.recv()
    client = sw.Client(REGISTRY, transports=["tcp"])
    copies = [
        [
            sw.Part(key, torch.zeros(half, dtype=torch.bfloat16), sw.Slice([0] * len(half), half))
            for key, shape in shapes.items()
            for half in [(*shape[:-1], shape[-1] // 2)]
        ]
        for _ in range(2)
    ]
    policies = [client.subscribe("model", parts) for parts in copies]
    while True:
        results = []
        for policy, whole in zip(policies, (True, False), strict=True):
            start = time.perf_counter()
            report = policy.pull(whole=whole)
            results.append((time.perf_counter() - start, report.wire_bytes))
        if not all(torch.equal(a.tensor, b.tensor) for a, b in zip(*copies, strict=True)):
            sys.exit("a delta gave other weights than a whole read")
        pipe.send(results)
        pipe.recv()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    steps = parser.parse_args().steps
    isolate()
    trainer = start_host(0, 0, train)
    workers = [start_host(number, rate, work) for number, rate in enumerate(MEGABITS, 1)]
    rows = []
    with sw.Registry(listen=REGISTRY):
        (shapes,) = ask([trainer], "linked")
        for worker in workers:
            worker.send("linked")
            ask([worker], shapes)
        print(
            "step  changed   wire  publish  "
            + "".join(f"{r:5} Mb/s: whole, delta  " for r in MEGABITS)
        )
        for step in range(1, steps + 1):
            ((changed, publish),) = ask([trainer], step)
            pulls = [ask([worker], "pull")[0] for worker in workers]
            (_, whole_bytes), (_, delta_bytes) = pulls[0]
            times = [seconds for both in pulls for seconds, _ in both]
            rows.append([changed, delta_bytes / whole_bytes, publish, *times])
            print_row(f"{step:4}", rows[-1])
    print_row(" med", [statistics.median(column) for column in zip(*rows, strict=True)])


def print_row(label: str, row: list[float]) -> None:
    changed, wire, *times = row
    milliseconds = "".join(f"{1000 * seconds:9.0f} ms" for seconds in times)
    print(f"{label}  {changed:7.2%}  {wire:.3f}{milliseconds}", flush=True)


if __name__ == "__main__":
    main()
