"""An engine that holds block FP8 follows a trainer that holds float32."""

import copy

import torch

import shardwire as sw
from engines import cold, distance_of, engine, train
from shardwire.integrations.vllm import commit, stage, update
from tiny_models import tiny

BLOCK = 128
TOLERANCE = 0.03
"""Of logprobs, since vLLM takes FP8 only with 16-bit activations. The weights must be exact."""
QUANTIZATION = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [BLOCK, BLOCK],
}


@torch.no_grad()
def rounded(model):
    """With the values that its codes and scales stand for."""
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            blocks = weight.view(len(weight) // BLOCK, BLOCK, -1, BLOCK)
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            blocks.copy_((blocks / scales).to(torch.float8_e4m3fn).float() * scales)
    return model


def assert_holds(llm, model):
    expected = rounded(model)
    mlp = expected.model.layers[0].mlp
    fused = llm.collective_rpc("computed_weight", args=("model.layers.0.mlp.gate_up_proj",))
    down = llm.collective_rpc("computed_weight", args=("model.layers.0.mlp.down_proj",))
    for rank in range(2):
        halves = [each.weight.chunk(2)[rank] for each in (mlp.gate_proj, mlp.up_proj)]
        assert torch.equal(torch.tensor(fused[rank]).T, torch.cat(halves))
        assert torch.equal(torch.tensor(down[rank]).T, mlp.down_proj.weight.chunk(2, 1)[rank])
    assert distance_of(llm, expected) < TOLERANCE


def test_it_starts_pulls_and_stages_in_block_fp8(registry, tmp_path):
    model = tiny("llama", hidden_size=256, head_dim=128, intermediate_size=512)
    config = copy.deepcopy(model.config)
    config.quantization_config = QUANTIZATION
    config.save_pretrained(tmp_path)
    options = cold(registry) | {"worker_extension_cls": "plain_cpu.fp8.Extension"}
    with sw.Volume(registry.address) as volume:
        weights = volume.share(
            "policy",
            model,
            quantize=sw.BlockFP8.from_config(tmp_path),
            dtype_overrides={"*": torch.bfloat16},
            delta=True,
        )
        weights.publish(1)
        with engine(tmp_path, tensor_parallel_size=2, dtype="bfloat16", **options) as llm:
            assert_holds(llm, model)

            with weights.update(2):
                train(model)
            assert distance_of(llm, rounded(model)) > 5 * TOLERANCE
            for report in update(llm, 2):
                assert report["direct_share"] == 1
                assert report["bytes"] < 1.1 * model.num_parameters() / 2
            assert_holds(llm, model)
            update(llm, 2)
            assert_holds(llm, model)

            for version in (3, 4):
                old = copy.deepcopy(model)
                with weights.update(version), torch.no_grad():
                    model.model.layers[0].mlp.down_proj.weight[:4] *= -1
                stage(llm, version)
                weights.wait_pulled(readers=2, timeout=60)
                assert_holds(llm, old)
                reports = commit(llm)
                assert_holds(llm, model)
            # The live weights are packed, so only the staged copy can be the base of a delta.
            assert all(each["wire_bytes"] < 0.02 * each["bytes"] for each in reports)
