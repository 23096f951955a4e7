"""Teaches a small model to use long words, with vLLM generating and shardwire syncing the weights.

    python examples/rl_loop/main.py

With no GPU, from a checkout:

    SHARDWIRE_FETCH=HuggingFaceTB/SmolLM2-135M-Instruct \
        ./dev with-engine vllm python examples/rl_loop/main.py
"""

import argparse
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams

import shardwire as sw
from shardwire.integrations.vllm import update

PROMPT = [{"role": "user", "content": "Describe the sea."}]
SAMPLING = SamplingParams(n=4, max_tokens=8, ignore_eos=True, logprobs=0)


def reward(text: str) -> float:
    return len(text) / max(len(text.split()), 1)


def logprobs_of(model: Any, prompt: list[int], completions: list[list[int]]) -> torch.Tensor:
    tokens = torch.tensor([prompt + each for each in completions], device=model.device)
    logits: torch.Tensor = model(input_ids=tokens).logits[:, len(prompt) - 1 : -1]
    return logits.log_softmax(-1).gather(-1, tokens[:, len(prompt) :, None])[..., 0].cpu()


def train(model: Any, weights: sw.Share, llm: LLM, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    for step in range(1, steps + 1):
        [result] = llm.chat(PROMPT, SAMPLING, use_tqdm=False)
        samples = result.outputs
        tokens = result.prompt_token_ids, [list(each.token_ids) for each in samples]
        rewards = torch.tensor([reward(each.text) for each in samples])

        # REINFORCE, with the group's mean as the baseline.
        logprobs = logprobs_of(model, *tokens)
        loss = -((rewards - rewards.mean()) * logprobs.sum(-1)).mean()
        loss.backward()
        with weights.update(version=step):
            optimizer.step()
        optimizer.zero_grad()

        began = time.perf_counter()
        reports = update(llm, version=step)
        seconds = time.perf_counter() - began

        # An engine that had missed a sync would be off by about as much as a step moves the model.
        with torch.no_grad():
            sampled = torch.tensor([each.cumulative_logprob for each in samples])
            gap = (logprobs.sum(-1) - sampled).abs().max()
            moved = (logprobs_of(model, *tokens) - logprobs).sum(-1).abs().max()
        print(
            f"step {step}: reward {rewards.mean():.2f}, "
            f"logprobs off by {gap:.1e} and moved by {moved:.1e}, "
            f"synced {sum(each['bytes'] for each in reports):,} bytes in {seconds:.3f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    with sw.Registry() as registry, sw.Volume(registry.address) as volume:
        weights = volume.share("policy", model)
        weights.publish(version=0)
        llm = LLM(
            arguments.model,
            # The engine reads no checkpoint: its first weights come from the trainer too.
            load_format="shardwire",
            model_loader_extra_config={"registry": registry.address, "name": "policy"},
            weight_transfer_config={"backend": "shardwire"},
            # A small engine, which leaves most of the device to the trainer.
            dtype="float32",
            enforce_eager=True,
            max_model_len=128,
            max_num_seqs=SAMPLING.n,
            gpu_memory_utilization=0.3,
            kv_cache_memory_bytes=256 << 20,
        )
        train(model, weights, llm, arguments.steps)


if __name__ == "__main__":
    main()
