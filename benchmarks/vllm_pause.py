"""How long vLLM pauses for new weights: a pull, against its own reload from shared memory.

Usage: vllm_pause.py [CASE...]. Both run in turn on one engine, in bf16.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from vllm import LLM

import shardwire as sw
from shardwire.integrations.vllm import update

BLOCKS, ROUNDS = 2, 5
CASES = {
    # SmolLM2-135M.
    "dense": (
        1,
        hf.LlamaConfig(
            vocab_size=49152,
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=30,
            num_attention_heads=9,
            num_key_value_heads=3,
            tie_word_embeddings=True,
        ),
    ),
    # Two of the 48 layers of Qwen3-30B-A3B, and a twelfth of its vocabulary.
    "moe": (
        2,
        hf.Qwen3MoeConfig(
            vocab_size=12672,
            hidden_size=2048,
            moe_intermediate_size=768,
            num_hidden_layers=2,
            num_attention_heads=32,
            num_key_value_heads=4,
            head_dim=128,
            num_experts=128,
            num_experts_per_tok=8,
        ),
    ),
}


def build(config: Any) -> Any:
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(0.01)
    return model


def seconds(call: Callable[[], object]) -> list[float]:
    """The first call is left out: it plans, or maps the file."""
    times = []
    for _ in range(ROUNDS + 1):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return times[1:]


def measure(case: str, folder: str, volume: sw.Volume, registry: str) -> None:
    ranks, config = CASES[case]
    model = build(config)
    model.save_pretrained(folder)
    # vLLM's copies get all the processors too.
    os.environ["OMP_NUM_THREADS"] = str(max(len(os.sched_getaffinity(0)) // ranks, 1))
    llm = LLM(
        folder,
        tensor_parallel_size=ranks,
        enforce_eager=True,
        skip_tokenizer_init=True,
        max_model_len=32,
        max_num_seqs=1,
        max_num_batched_tokens=32,
        kv_cache_memory_bytes=32 << 20,
        weight_transfer_config={"backend": "shardwire"},
    )
    llm.init_weight_transfer_engine({"init_info": {"registry": registry, "name": case}})
    weights, versions = volume.share(case, model), iter(range(1, 1000))
    reports: list[dict[str, Any]] = []

    def pull() -> None:
        weights.publish(version := next(versions))
        reports[:] = update(llm, version)

    for memory in ("caller's", "volume"):
        if memory == "volume":
            volume.adopt(model)
        reloads, pulls = [], []
        for _ in range(BLOCKS):
            reloads += seconds(lambda: llm.collective_rpc("reload_weights"))
            pulls += seconds(pull)
        theirs, ours = statistics.median(reloads), statistics.median(pulls)
        print(
            f"{case}, TP {ranks}, {memory} memory: reload_weights {1e3 * theirs:.0f} ms, "
            f"shardwire {1e3 * ours:.0f} ms, {theirs / ours:.1f}x. Each rank reads "
            f"{reports[0]['bytes'] / 2**20:.0f} MiB in {1e3 * reports[0]['transfer_seconds']:.0f} "
            f"ms, {reports[0]['direct_share']:.0%} direct, with "
            f"{reports[0]['staging_bytes'] / 2**20:.0f} MiB of staging.",
            flush=True,
        )
    llm.llm_engine.engine_core.shutdown()


def main() -> None:
    for case in sys.argv[1:] or CASES:
        with (
            tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
            sw.Registry() as registry,
            sw.Volume(registry.address) as volume,
        ):
            measure(case, folder, volume, registry.address)


if __name__ == "__main__":
    main()
