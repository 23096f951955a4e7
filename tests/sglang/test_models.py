"""Other architectures and layouts. Each starts an engine."""

import pytest

import shardwire as sw
from sglang_engines import REQUEST, assert_matches, engine, tiny, train
from shardwire.integrations.sglang import update

MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "mscale": 1.0, "mscale_all_dim": 1.0}
YARN |= {"original_max_position_embeddings": 64, "beta_fast": 32.0, "beta_slow": 1.0}
SETTINGS = {
    "qwen3_moe": MOE | {"num_experts": 4, "head_dim": 32},
    "deepseek_v3": MOE
    | {
        "num_key_value_heads": 4,
        "q_lora_rank": 64,
        "kv_lora_rank": 64,
        "qk_rope_head_dim": 32,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "rope_parameters": YARN,  # SGLang has no other for this model on the CPU.
    },
}


@pytest.mark.parametrize(
    ("model_type", "options", "is_direct"),
    [
        pytest.param("qwen3_moe", {"tp_size": 2}, True, id="qwen3_moe"),
        pytest.param("qwen3_moe", {"tp_size": 2, "ep_size": 2}, True, id="expert parallel"),
        # Its loader has threads, joins two keys, and derives weights from a third.
        pytest.param("deepseek_v3", {"tp_size": 2}, False, id="deepseek_v3"),
    ],
)
def test_logprobs_follow_three_versions(registry, tmp_path, model_type, options, is_direct):
    model = tiny(model_type, **SETTINGS[model_type])
    with sw.Volume(registry.address) as volume, engine(model, tmp_path, **options) as started:
        weights = volume.share("policy", model)
        for version in (1, 2, 3):
            with weights.update(version):
                train(model)
            for report in update(started, registry.address, version):
                assert (
                    report["direct_share"] == 1 if is_direct else 0.6 < report["direct_share"] < 1
                )
            assert_matches(started.generate(**REQUEST), model)
