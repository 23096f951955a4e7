"""Megatron-Core's GPTModel, whose logits a model of transformers must give after a pull."""

import functools
import zlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwire as sw
from fp8_reference import differences, quantized_state
from pretrained import CAUSAL, MOE, TEXT, TOKENS, checkpoint_of, no_gather

EXPERTS = {"num_moe_experts": 6, "moe_ffn_hidden_size": 12, "moe_router_topk": 2}
MODELS = {
    "llama": ({**TEXT, "tie_word_embeddings": True}, {}),
    "mistral": (TEXT, {}),
    "qwen2": (TEXT, {"add_qkv_bias": True}),
    "qwen3": ({**TEXT, "head_dim": 8}, {"qk_layernorm": True, "kv_channels": 8}),
    "qwen3_moe": ({**TEXT, **MOE, "norm_topk_prob": True}, {**EXPERTS, "qk_layernorm": True}),
    "mixtral": (CAUSAL["mixtral"], {**EXPERTS, "moe_ffn_hidden_size": 24}),
    "qwen2_moe": (
        {**TEXT, **MOE, "shared_expert_intermediate_size": 20},
        {
            **EXPERTS,
            "add_qkv_bias": True,
            "moe_router_pre_softmax": True,
            "moe_shared_expert_intermediate_size": 20,
            "moe_shared_expert_gate": True,
        },
    ),
    "deepseek_v3": (
        {
            **CAUSAL["deepseek_v3"],
            "num_key_value_heads": 4,
            "num_experts_per_tok": 2,
            "n_group": 1,
            "topk_group": 1,
            "qk_nope_head_dim": 4,
            "qk_rope_head_dim": 4,
            "v_head_dim": 8,
        },
        {
            **EXPERTS,
            "num_moe_experts": 8,
            "moe_layer_freq": [0, 1],
            "moe_shared_expert_intermediate_size": 12,
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_topk_scaling_factor": 2.5,
            "qk_layernorm": True,
            "q_lora_rank": 8,
            "kv_lora_rank": 8,
            "qk_head_dim": 4,
            "qk_pos_emb_head_dim": 4,
            "v_head_dim": 8,
            "rope_type": "rope",
            "kv_channels": 8,
        },
    ),
}


@functools.cache
def without_a_gpu():
    """Stands in for CUDA, and for what Megatron takes from Transformer Engine."""
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    def attention(self, *, k_channels=None, v_channels=None, **options):
        assert k_channels == v_channels  # Only Transformer Engine's takes these of MLA.
        plain_attention(self, **options)

    plain_attention, DotProductAttention.__init__ = DotProductAttention.__init__, attention
    mock.patch("megatron.core.transformer.moe.moe_utils.te_general_gemm", None, create=True).start()
    mock.patch("megatron.core.transformer.multi_latent_attention.TELinear", ()).start()
    mock.patch("torch.cuda.current_device", return_value="cpu").start()
    mock.patch("torch.Tensor.cuda", lambda tensor: tensor).start()
    mock.patch("megatron.core.tensor_parallel.get_cuda_rng_tracker").start()
    torch.compiler.set_stance("force_eager")


def gpt_chunks(config, tp=1, pp=1, ep=1, vp=None, **settings):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp, vp, expert_model_parallel_size=ep)
    kind = MLATransformerConfig if config.model_type == "deepseek_v3" else TransformerConfig
    common = {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "layernorm_epsilon": config.rms_norm_eps,
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "use_cpu_initialization": True,
        "init_method_std": 0.3,
        "pipeline_dtype": torch.float32,
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": vp,
        "expert_model_parallel_size": ep,
    }
    own = kind(**{**common, **MODELS[config.model_type][1], **settings})
    chunks = []
    for stage in range(vp) if vp else [None]:
        where = {"ignore_virtual": vp is None, "vp_stage": stage}
        chunk = GPTModel(
            own,
            get_gpt_decoder_block_spec(own, False, normalization="RMSNorm", vp_stage=stage),
            vocab_size=128,  # Padded so far that some ranks hold only padding.
            max_sequence_length=8,
            pre_process=parallel_state.is_pipeline_first_stage(**where),
            post_process=parallel_state.is_pipeline_last_stage(**where),
            share_embeddings_and_output_weights=config.tie_word_embeddings,
            position_embedding_type="rope",
            rotary_base=config.rope_parameters["rope_theta"],
            parallel_output=False,
            vp_stage=stage,
        )
        chunks.append(chunk.eval())
    return chunks


def fill(chunks, seed):
    """Gives each shard its part of a whole tensor that depends only on Megatron's key for it."""
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

    for chunk in chunks:
        state = chunk.sharded_state_dict()
        apply_factories(state)
        for entry in state.values():
            for shard in entry if isinstance(entry, list) else [entry]:
                if isinstance(shard, ShardedTensor):
                    torch.manual_seed(zlib.crc32(shard.key.encode()) + seed)
                    whole = torch.randn(shard.global_shape) * 0.3
                    shard.data.detach().copy_(whole[shard.global_slice()])


def logits_of(model):
    future = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
    with torch.no_grad():
        return model(TOKENS, torch.arange(8)[None], future)[..., : TEXT["vocab_size"]]


def configured(family, **settings):
    from transformers import AutoConfig

    return AutoConfig.for_model(family, **{**MODELS[family][0], **settings})


def sync(address, family, layout):
    from transformers import AutoModelForCausalLM

    from shardwire.integrations.megatron import weights

    without_a_gpu()
    config = configured(family, num_hidden_layers=4 if "vp" in layout else 2)
    unsharded, wanted = gpt_chunks(config), {}
    for version in (1, 2):
        fill(unsharded, version)
        wanted[version] = logits_of(unsharded[0])

    chunks, worker = gpt_chunks(config, **layout), AutoModelForCausalLM.from_config(config).eval()
    with sw.Volume(address) as volume, sw.Client(address) as client:
        with no_gather():
            share = volume.share("m", weights(chunks, config), rank=dist.get_rank(), world_size=4)
        policy = client.subscribe("m", worker)
        for version in (1, 2):
            with share.update(version):
                for parameter in chunks[0].parameters():
                    parameter.data = parameter.data.clone()  # As offloading does.
                fill(chunks, version)
            assert policy.pull(version=version).unread_keys == ()
            torch.testing.assert_close(worker(TOKENS).logits, wanted[version])
            dist.barrier()
        saved = {f"m/{key}" for key in checkpoint_of(worker)}
        assert set(client.keys("m/")) == saved
        dist.barrier()


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {"tp": 2, "pp": 2}),
        ("mistral", {"pp": 2, "vp": 2}),
        ("qwen2", {"tp": 4}),  # More ranks than query groups.
        ("qwen3", {"tp": 2}),
        ("qwen3_moe", {"pp": 2, "ep": 2}),
        ("mixtral", {"tp": 2, "ep": 2}),
        ("qwen2_moe", {"tp": 2, "pp": 2}),
        ("deepseek_v3", {"tp": 2, "ep": 2}),
    ],
    ids=str,
)
def test_a_worker_computes_what_megatron_does(ranks, registry, family, layout):
    ranks.run(sync, registry.address, family, layout)


def quantize(address):
    from shardwire.integrations.megatron import weights

    without_a_gpu()
    config = configured("qwen3_moe", num_hidden_layers=2)
    chunks = gpt_chunks(config, tp=2, pp=2)
    fill(chunks, 1)
    parts, rank = weights(chunks, config), {"rank": dist.get_rank(), "world_size": 4}
    with sw.Volume(address) as volume, sw.Client(address) as client:
        volume.share("plain", parts, **rank).publish(1)
        fp8 = sw.BlockFP8(block=(5, 7))
        volume.share("fp8", parts, **rank, quantize=fp8, group=dist.group.WORLD).publish(1)
        dist.barrier()
        whole = {key.removeprefix("plain/"): client.get(key) for key in client.keys("plain/")}
        linear = [key for key in whole if key.endswith("_proj.weight")]
        assert differences(client, "fp8", quantized_state(whole, linear, block=(5, 7))) == []
        dist.barrier()


def test_blocks_of_fp8_are_those_of_the_checkpoint(ranks, registry):
    ranks.run(quantize, registry.address)


def refuse():
    from shardwire.integrations.megatron import weights

    without_a_gpu()
    config = configured("llama")
    (model,) = gpt_chunks(config)
    for change, error, message in [
        ({"model_type": "gemma"}, sw.Unsupported, "'gemma' are not known"),
        ({"num_key_value_heads": 4}, sw.InvalidArgument, "num_key_value_heads=4, but.* has 2"),
        ({"tie_word_embeddings": False}, sw.InvalidArgument, "tie_word_embeddings=False"),
        ({"vocab_size": 200}, sw.InvalidArgument, "200 tokens"),
    ]:
        with pytest.raises(error, match=message):
            weights(model, {**config.to_dict(), **change})()
    with pytest.raises(sw.InvalidArgument, match="not a Linear"):
        weights(torch.nn.Linear(1, 1), config)
    with pytest.raises(sw.Unsupported, match="needs gated_linear_unit=True"):
        weights(gpt_chunks(config, gated_linear_unit=False), config)

    (model,) = gpt_chunks(config)
    keys = [part.key for part in weights(model, config)()]
    model.value_head = torch.nn.Linear(16, 1)
    with pytest.raises(sw.Unsupported, match=r"known for 'value_head\.weight'.*skip="):
        weights(model, config)()
    assert [part.key for part in weights(model, config, skip=["value_head.*"])()] == keys


def test_what_has_no_known_checkpoint_is_refused(ranks):
    ranks.run(refuse)
