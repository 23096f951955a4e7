"""Starts real vLLM engines, and compares them with the model that transformers runs."""

import contextlib

import torch

PROMPT = [5, 17, 99, 3, 42, 200, 7, 7, 150, 61, 33, 12] * 3
"""Longer than a block of the prefix cache."""
OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "enable_prefix_caching": True,
    "block_size": 32,
    "max_model_len": 96,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 128,
    "kv_cache_memory_bytes": 32 << 20,
    "weight_transfer_config": {"backend": "shardwire"},
}


@contextlib.contextmanager
def engine(folder, **options):
    from vllm import LLM

    llm = LLM(str(folder), **OPTIONS | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def cold(registry, **settings):
    """The options of an engine that starts with no checkpoint."""
    extra = {"registry": registry.address, "name": "policy", **settings}
    return {"load_format": "shardwire", "model_loader_extra_config": extra}


def train(model):
    """One step of a real optimizer, large enough to change every logprob."""
    tokens = torch.randint(3, 250, (2, 16))
    parameters = [each for each in model.parameters() if each.requires_grad]
    model(input_ids=tokens, labels=tokens).loss.backward()
    torch.optim.Adam(parameters, lr=0.01 if model.num_parameters() < 1e7 else 1e-4).step()
    model.zero_grad()


def generate(llm, **options):
    from vllm import SamplingParams

    asked = SamplingParams(
        temperature=0, max_tokens=6, logprobs=5, ignore_eos=True, detokenize=False
    )
    [result] = llm.generate([{"prompt_token_ids": PROMPT}], asked, use_tqdm=False, **options)
    return result


@torch.no_grad()
def distance(model, tokens, logprobs):
    """The largest difference from the model, for each generated token's {id: logprob}."""
    assert len(tokens) == len(logprobs) == 6
    logits = model(input_ids=torch.tensor([PROMPT + list(tokens)])).logits[0, len(PROMPT) - 1 : -1]
    rows = logits.float().log_softmax(-1)
    return max(
        abs(value - row[token].item())
        for row, step in zip(rows, logprobs, strict=True)
        for token, value in step.items()
    )


def distance_of(llm, model, **options):
    [output] = generate(llm, **options).outputs
    logprobs = [{token: each.logprob for token, each in step.items()} for step in output.logprobs]
    return distance(model, output.token_ids, logprobs)


def assert_matches(llm, model, **options):
    assert distance_of(llm, model, **options) < 2e-4
