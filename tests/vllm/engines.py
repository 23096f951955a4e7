"""Starts real vLLM engines, and compares them with the model that transformers runs."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.request

import torch

PROMPT = [5, 17, 99, 3, 42, 200, 7, 7, 150, 61, 33, 12] * 3
"""Longer than a block of the prefix cache."""
TOLERANCE = 2e-4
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


class Server:
    """`vllm serve`, driven over HTTP alone."""

    def __init__(self, folder, **options):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        command = ["vllm", "serve", str(folder), "--host", "127.0.0.1", "--port", str(self._port)]
        for name, value in (OPTIONS | options | {"return_tokens_as_token_ids": True}).items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                command += [f"--{flag}" if value else f"--no-{flag}"]
            else:
                command += [f"--{flag}", value if isinstance(value, str) else json.dumps(value)]
        self._process = subprocess.Popen(command, env=os.environ | {"VLLM_SERVER_DEV_MODE": "1"})

    def close(self):
        self._process.terminate()
        self._process.wait()

    def post(self, path, **body):
        url, headers = f"http://127.0.0.1:{self._port}/{path}", {"Content-Type": "application/json"}
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        while True:
            try:
                with urllib.request.urlopen(request) as response:
                    return json.load(response)
            except urllib.error.HTTPError as error:
                raise RuntimeError(error.read().decode()) from None
            except urllib.error.URLError:
                assert self._process.poll() is None, "the server has ended"
                time.sleep(0.2)

    def stage(self, version):
        self.post("update_weights", update_info={"action": "stage", "version": version})

    def states(self):
        statuses = self.post("collective_rpc", method="shardwire_status")["results"]
        return {each["state"] for each in statuses}

    def update(self, version, **info):
        self.post("start_weight_update")
        self.post("update_weights", update_info={"version": version, **info})
        self.post("finish_weight_update", weight_version=str(version))
        return self.post("collective_rpc", method="shardwire_report")["results"]

    def distance_of(self, model):
        asked = {"temperature": 0, "max_tokens": 6, "logprobs": 5, "ignore_eos": True}
        [choice] = self.post("v1/completions", prompt=PROMPT, **asked)["choices"]
        tokens = [int(name.removeprefix("token_id:")) for name in choice["logprobs"]["tokens"]]
        logprobs = [
            {int(name.removeprefix("token_id:")): value for name, value in step.items()}
            for step in choice["logprobs"]["top_logprobs"]
        ]
        return distance(model, tokens, logprobs)


def cold(registry, **settings):
    """The options of an engine that starts with no checkpoint."""
    extra = {"registry": registry.address, "name": "policy", **settings}
    return {"load_format": "shardwire", "model_loader_extra_config": extra}


def train(model):
    """One step of a real optimizer, large enough to change every logprob."""
    tokens = torch.randint(3, 240, (2, 16))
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
    assert distance_of(llm, model, **options) < TOLERANCE
