"""Starts real SGLang engines on tiny models, and compares them with transformers."""

import contextlib

import torch
import transformers as hf

PROMPT = [5, 17, 99, 3, 42, 200, 7, 7, 150, 61, 33, 12]
OPTIONS = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "context_length": 64,
    "max_total_tokens": 512,
    "sleep_on_idle": True,
}
REQUEST = {
    "input_ids": PROMPT,
    "sampling_params": {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True},
    "return_logprob": True,
    "top_logprobs_num": 5,
}
SMALL = {
    "vocab_size": 250,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny(model_type, seed=0, **settings):
    torch.manual_seed(seed)
    config = hf.AutoConfig.for_model(model_type, **SMALL | settings)
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.config.architectures = [type(model).__name__]
    return model


@contextlib.contextmanager
def engine(model, folder, **options):
    """It gets only the config, and so starts with random weights."""
    import sglang

    model.config.save_pretrained(folder)
    started = sglang.Engine(model_path=str(folder), **OPTIONS | options)
    try:
        yield started
    finally:
        started.shutdown()


def train(model):
    """One step of a real optimizer, large enough to change every logprob."""
    tokens = torch.randint(3, 250, (2, 16))
    model(input_ids=tokens, labels=tokens).loss.backward()
    torch.optim.Adam(model.parameters(), lr=0.01).step()
    model.zero_grad()


@torch.no_grad()
def distance(result, model):
    """The largest difference of a result's top logprobs from the model's."""
    tokens, steps = result["output_ids"], result["meta_info"]["output_top_logprobs"]
    assert len(tokens) == len(steps) == 4
    logits = model(input_ids=torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
    return max(
        abs(value - row[token].item())
        for row, step in zip(logits.log_softmax(-1), steps, strict=True)
        for value, token, _ in step
    )


def assert_matches(result, model):
    assert distance(result, model) < 2e-4
