"""The examples train SmolLM2-135M-Instruct with a real vLLM, which must keep up with them."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import requests
import torch
from peft import LoraConfig

import shardwire as sw

EXAMPLES = Path(__file__).parents[2] / "examples"
TRL_EXAMPLE = EXAMPLES / "trl_grpo/main.py"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_BYTES = 4 * 134_515_008
TEXT = "The sea is wide"


def steps_of(*command):
    """The lines that the example prints for its three steps."""
    output = subprocess.check_output([sys.executable, *command], text=True, timeout=280)
    lines = re.findall(r"^step \d+: .*", output, re.MULTILINE)
    assert [figure("step", line) for line in lines] == [1, 2, 3], output
    return lines


def figure(words, line):
    return float(re.search(rf"{words} ([\d.,e+-]*\d)", line)[1].replace(",", ""))


def assert_in_sync(line):
    assert figure("off by", line) < 1e-3
    assert figure("synced", line) == MODEL_BYTES
    assert figure("bytes in", line) > 0


def test_the_engine_of_the_rl_loop_follows_every_step():
    for line in steps_of(EXAMPLES / "rl_loop/main.py"):
        assert_in_sync(line)
        assert figure("moved by", line) > 0.1


@pytest.fixture(scope="module")
def server():
    with runpy.run_path(str(TRL_EXAMPLE))["vllm_server"](MODEL) as url:
        yield url


def logprobs_on(server):
    asked = {"model": MODEL, "prompt": TEXT, "max_tokens": 1, "prompt_logprobs": 0}
    [choice] = requests.post(f"{server}/v1/completions", json=asked).json()["choices"]
    return [each["logprob"] for token in choice["prompt_logprobs"][1:] for each in token.values()]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_server_follows_every_step_of_trl(server, ranks):
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    before = logprobs_on(server)
    for line in steps_of(*torchrun, TRL_EXAMPLE, "--server", server):
        assert_in_sync(line)
        assert figure("gradient norm", line) > 0
    assert logprobs_on(server) != pytest.approx(before, abs=0.01)


def trainer_of(model, folder, server, mode="server", **options):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import GRPOConfig

    from shardwire.integrations.trl import GRPOTrainer

    config = GRPOConfig(
        folder, use_cpu=True, bf16=False, use_vllm=True, vllm_mode=mode, vllm_server_base_url=server
    )
    return GRPOTrainer(
        model,
        lambda completions, **others: [0.0] * len(completions),
        config,
        train_dataset=Dataset.from_list([{"prompt": "The sea"}] * 8),
        processing_class=AutoTokenizer.from_pretrained(MODEL),
        **options,
    )


def test_trl_names_what_it_cannot_sync(server, tmp_path):
    with pytest.raises(sw.InvalidArgument, match='vllm_mode="server"'):
        trainer_of(MODEL, tmp_path, server, mode="colocate")
    with pytest.raises(sw.PeerLost, match="init_info has no 'adress'"):
        trainer_of(MODEL, tmp_path, server, init_info={"adress": "a:1"})


def test_trl_refuses_a_server_that_is_set_up_for_another_sync(server, tmp_path, monkeypatch):
    from trl.generation.vllm_client import VLLMClient

    # No other back end starts without a GPU.
    info = VLLMClient(server).get_server_info() | {"weight_transfer_config": {"backend": "nccl"}}
    monkeypatch.setattr(VLLMClient, "get_server_info", lambda client: info)
    with pytest.raises(sw.InvalidArgument, match="back end is 'nccl'; start it with"):
        trainer_of(MODEL, tmp_path, server)
    info["lora_config"] = {"max_lora_rank": 8, "max_loras": 2}
    with pytest.raises(sw.Unsupported, match="without --enable-lora"):
        trainer_of(MODEL, tmp_path, server, peft_config=LoraConfig(task_type="CAUSAL_LM"))


@torch.no_grad()
def test_trl_syncs_lora_merged(server, tmp_path):
    trainer = trainer_of(MODEL, tmp_path, server, peft_config=LoraConfig(task_type="CAUSAL_LM"))
    tokens = trainer.processing_class(TEXT, return_tensors="pt").input_ids
    for _ in range(2):
        for name, parameter in trainer.model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.1)
        logits = trainer.model(input_ids=tokens).logits[0, :-1]
        expected = logits.log_softmax(-1).gather(-1, tokens[0, 1:, None]).flatten().tolist()
        assert logprobs_on(server) != pytest.approx(expected, abs=0.01)
        trainer.vllm_generation.sync_weights()
        assert logprobs_on(server) == pytest.approx(expected, abs=1e-3)


def test_trl_stops_with_the_servers_reason_if_it_lacks_a_key(server, tmp_path):
    trainer = trainer_of(MODEL, tmp_path, server)
    del trainer.model.model.layers[-1]
    before = logprobs_on(server)
    with pytest.raises(sw.PeerLost, match=r"no published key fills 'model\.layers\.29"):
        trainer.train()
    assert logprobs_on(server) == pytest.approx(before, abs=1e-4)


def test_trl_casts_on_the_trainer_if_asked(server, tmp_path):
    options = {"share_options": {"dtype": "bfloat16"}, "init_info": {"verify": True}}
    trainer = trainer_of(MODEL, tmp_path, server, **options)
    trainer.model.train()
    trainer.vllm_generation.sync_weights()
    assert trainer._metrics["train"]["shardwire/bytes"] == [MODEL_BYTES / 2]
