"""A model of peft: its adapter alone, merged, and as it is."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from zero3 import zero3_engine

import shardwire as sw
from fp8_reference import differences, quantized_state
from pretrained import (
    TOKENS,
    assert_published,
    assert_same,
    checkpoint_of,
    fsdp1,
    no_gather,
    tiny_model,
)
from shardwire.integrations.peft import adapter, merged

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
CASES = {
    "linear": ("llama", {"target_modules": "all-linear", "use_rslora": True}),
    "transposed": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    "embedding": ("mixtral", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
    "copied head": ("qwen3_moe", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
    "experts": ("qwen3_moe", {"target_modules": ["o_proj"], "target_parameters": EXPERTS}),
    "transposed experts": ("gpt_oss", {"target_modules": [], "target_parameters": EXPERTS}),
    "renamed": ("llava", {"target_modules": ["q_proj"]}),
}


def randomised(model, seed=0):
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def lora_model(case, seed=0, **options):
    family, settings = CASES[case]
    config = peft.LoraConfig(r=2, lora_alpha=3, **{**settings, **options})
    return randomised(peft.get_peft_model(tiny_model(family, seed), config), seed)


def assert_merged(client, name, model):
    wanted = checkpoint_of(copy.deepcopy(model).merge_and_unload())
    got = {key: torch.zeros_like(tensor) for key, tensor in wanted.items()}
    with client.subscribe(name, got) as subscription:
        assert subscription.pull().unread_keys == ()
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_has_the_keys_of_its_file(volume, client, case):
    model = lora_model(case)
    volume.share("m", adapter(model)).publish(1)
    saved = checkpoint_of(model)
    assert_published(client, "m", saved)
    assert len(client.keys("m/")) == len(saved)


@pytest.mark.parametrize("config", [peft.IA3Config(), peft.LoraConfig(use_dora=True)])
def test_an_adapter_need_not_be_plain_lora(volume, client, config):
    model = randomised(peft.get_peft_model(tiny_model("llama"), config))
    volume.share("m", adapter(model)).publish(1)
    assert_published(client, "m", checkpoint_of(model))


def test_an_adapter_is_served_in_place(volume, client):
    model = lora_model("linear")
    share = volume.share("m", adapter(model))
    share.publish(1)
    randomised(model, 1)
    with pytest.raises(sw.VerifyFailed, match="was changed"):
        client.get(client.keys("m/")[0])
    share.publish(2)
    assert_published(client, "m", checkpoint_of(model))


@pytest.mark.parametrize("case", CASES)
def test_merging_gives_the_base_checkpoint_and_leaves_the_model(volume, client, case):
    model = lora_model(case)
    share = volume.share("m", merged(model))
    for version in (1, 2):
        before = copy.deepcopy(randomised(model, version).state_dict())
        share.publish(version)
        assert_merged(client, "m", model)
        assert_same(model.state_dict(), before)


def test_merging_follows_which_adapters_are_active(volume, client):
    model = lora_model("linear")
    model.add_adapter("second", peft.LoraConfig(r=3, target_modules=["q_proj"]))
    model.base_model.set_adapter(["default", "second"])
    share = volume.share("m", merged(randomised(model)))
    share.publish(1)
    assert_merged(client, "m", model)
    volume.share("second", adapter(model, "second")).publish(1)
    assert client.info(
        "second/base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    ).shape == (3, 16)
    assert len(client.keys("second/")) == 4

    with model.disable_adapter():
        share.publish(2)
    assert_published(client, "m", checkpoint_of(tiny_model("llama")))
    unmerged = copy.deepcopy(model)
    model.merge_adapter()
    share.publish(3)
    assert_merged(client, "m", unmerged)


def test_a_base_in_half_precision_keeps_its_type(volume, client):
    config = peft.LoraConfig(r=2, target_modules="all-linear")
    model = randomised(peft.get_peft_model(tiny_model("llama").bfloat16(), config))
    volume.share("m", merged(model)).publish(1)
    assert_merged(client, "m", model)


def shard(model, how):
    if how == "zero3":
        return zero3_engine(model)
    if how == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model)
    if how == "fsdp1":
        return fsdp1(model, use_orig_params=True)
    if how == "fsdp1 flat":  # A flat parameter is trained as a whole or not at all.
        return fsdp1(model, auto_wrap_policy=peft.utils.other.fsdp_auto_wrap_policy(model))
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
    for layer in model.get_base_model().model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def publish_shards(address, case, how):
    whole, model = lora_model(case), shard(lora_model(case), how)
    largest = max(each.numel() for key, each in whole.named_parameters() if "lora_" in key)
    rank = {"rank": dist.get_rank(), "world_size": 4}
    with sw.Volume(address) as volume, sw.Client(address) as client:
        with no_gather():
            volume.share("adapter", adapter(model), **rank).publish(1)
        with no_gather(largest):
            volume.share("merged", merged(model), **rank).publish(1)
        if how.startswith("fsdp1"):
            with pytest.raises(sw.Unsupported, match="outermost wrapper"):
                volume.share("inner", adapter(model.module), **rank)
        assert_published(client, "adapter", checkpoint_of(whole))
        assert_merged(client, "merged", whole)
        dist.barrier()


@pytest.mark.parametrize(
    ("case", "how"),
    [
        *((case, how) for case in ("linear", "experts") for how in ("fsdp2", "fsdp1", "zero3")),
        *(("copied head", how) for how in ("ddp", "fsdp2", "fsdp1", "fsdp1 flat", "zero3")),
        ("linear", "fsdp1 flat"),
    ],
)
def test_no_base_weight_is_gathered(ranks, registry, case, how):
    ranks.run(publish_shards, registry.address, case, how)


def quantize_merged(address, how):
    parts = merged(shard(lora_model("linear"), how))
    rank = {"rank": dist.get_rank(), "world_size": 4}
    group = None if how == "fsdp2" else dist.group.WORLD
    with sw.Volume(address) as volume, sw.Client(address) as client:
        volume.share("plain", parts, **rank).publish(1)
        share = volume.share("fp8", parts, **rank, quantize=sw.BlockFP8(), group=group)
        for version in (1, 2):
            share.publish(version)
        dist.barrier()
        whole = {key.removeprefix("plain/"): client.get(key) for key in client.keys("plain/")}
        linear = [key for key in whole if key.endswith("_proj.weight")]
        assert differences(client, "fp8", quantized_state(whole, linear)) == []
        dist.barrier()


@pytest.mark.parametrize("how", ["fsdp2", "zero3"])
def test_merged_weights_are_quantised(ranks, registry, how):
    ranks.run(quantize_merged, registry.address, how)


def merge_in_the_wrong_group(address):
    model = shard(lora_model("linear"), "fsdp2")
    alone, _ = dist.new_subgroups(1)
    with sw.Volume(address) as volume:
        with pytest.raises(sw.InvalidArgument, match="the group lacks some of it"):
            volume.share("m", merged(model, group=alone))
        if dist.get_rank() == 0:
            del model.get_base_model().model.layers[1]
        with pytest.raises(sw.InvalidArgument, match="ranks hold different LoRA layers"):
            volume.share("m", merged(model))


def test_the_group_must_hold_each_factor(ranks, registry):
    ranks.run(merge_in_the_wrong_group, registry.address)


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("case", ["experts", "embedding", "renamed"])
def test_the_model_itself_syncs_to_one_of_peft(volume, client, case, inner):
    trainer, worker = lora_model(case), lora_model(case, seed=1)
    if inner:
        trainer, worker = trainer.get_base_model(), worker.get_base_model()
    volume.share("m", trainer).publish(1)
    assert_published(client, "m", trainer.state_dict())
    client.subscribe("m", worker).pull()
    assert torch.equal(worker(TOKENS).logits, trainer(TOKENS).logits)
    with pytest.raises(sw.KeyNotFound):
        client.subscribe("m", tiny_model(CASES[case][0])).pull()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "like DoRA"),
        ({"lora_bias": True}, "lora_bias"),
        ({"target_modules": ["lm_head"]}, "ties the embedding and the head"),
        ({"modules_to_save": ["lm_head"]}, "ties the embedding and the head"),
        ({"trainable_token_indices": [1]}, "cannot merge"),
    ],
)
def test_what_cannot_be_merged_is_refused(volume, options, message):
    with pytest.raises(sw.Unsupported, match=message):
        volume.share("m", merged(lora_model("linear", **options)))


def test_other_models_are_refused():
    with pytest.raises(sw.InvalidArgument, match="get_peft_model returned, not a LlamaForCausalLM"):
        merged(tiny_model("llama"))
    with pytest.raises(sw.InvalidArgument, match="no adapter 'other', only 'default'"):
        adapter(lora_model("linear"), "other")
    with pytest.raises(sw.Unsupported, match="only LoRA"):
        merged(peft.get_peft_model(tiny_model("llama"), peft.IA3Config()))
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(sw.Unsupported, match="learnt prompt"):
        adapter(peft.get_peft_model(tiny_model("llama"), prompt))
