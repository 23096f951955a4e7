"""Trains a small model with TRL's GRPO, while a vLLM server generates and pulls the weights.

    python examples/trl_grpo/main.py

With no GPU, from a checkout:

    SHARDWIRE_FETCH=HuggingFaceTB/SmolLM2-135M-Instruct \
        ./dev with-engine vllm python examples/trl_grpo/main.py
"""

import argparse
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig

from shardwire.integrations.trl import GRPOTrainer  # In place of TRL's. Nothing else changes.

SERVER_FLAGS = [
    '--weight-transfer-config={"backend": "shardwire"}',
    "--logprobs-mode=processed_logprobs",
    # A small engine, which leaves most of the device to the trainer.
    "--dtype=float32",
    "--enforce-eager",
    "--max-model-len=128",
    "--max-num-seqs=4",
    "--gpu-memory-utilization=0.3",
    "--kv-cache-memory-bytes=256M",
]


@contextlib.contextmanager
def vllm_server(model: str) -> Iterator[str]:
    """Runs `vllm serve` on loopback, and yields its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    command = ["vllm", "serve", model, f"--host={host}", f"--port={port}", *SERVER_FLAGS]
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1"}  # For the routes that update weights.
    with subprocess.Popen(command, env=environment, stdout=sys.stderr) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex((host, port)) == 0:
                        break
                time.sleep(0.5)
            else:
                sys.exit("the vLLM server did not start")
            yield f"http://{host}:{port}"
        finally:
            server.terminate()


def long_words(completions: list[list[dict[str, str]]], **others: Any) -> list[float]:
    texts = [completion[0]["content"] for completion in completions]
    return [len(text) / max(len(text.split()), 1) for text in texts]


def train(model: str, server: str, steps: int, folder: str) -> None:
    config = GRPOConfig(
        folder,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=server,
        max_steps=steps,
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        num_generations=4,
        per_device_train_batch_size=4,
        max_completion_length=8,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
    )
    prompts = [{"prompt": [{"role": "user", "content": "Describe the sea."}]}] * 64
    trainer = GRPOTrainer(model, long_words, config, train_dataset=Dataset.from_list(prompts))
    trainer.train()
    if trainer.is_world_process_zero():
        for log in trainer.state.log_history[:steps]:
            print(
                f"step {log['step']}: reward {log['reward']:.2f}, "
                f"gradient norm {log['grad_norm']:.1f}, "
                f"logprobs off by {log['sampling/sampling_logp_difference/max']:.1e}, "
                f"synced {log['shardwire/bytes']:,.0f} bytes in {log['shardwire/seconds']:.3f} s"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--server", help="the URL of a vLLM server; by default one is started")
    arguments = parser.parse_args()
    if arguments.server is None and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        parser.error("several ranks need one server; start it, and give --server")
    with contextlib.ExitStack() as stack:
        server = arguments.server or stack.enter_context(vllm_server(arguments.model))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        train(arguments.model, server, arguments.steps, folder)


if __name__ == "__main__":
    main()
