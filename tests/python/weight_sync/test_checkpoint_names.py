"""A live model of transformers is published as `save_pretrained` would write it."""

import re

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shardwire as sw
from pretrained import (
    FAMILIES,
    assert_published,
    assert_same,
    checkpoint_of,
    no_gather,
    sharded_model,
    tiny_model,
)
from tensors import identical
from test_manual import block_named

UP = "model.layers.1.mlp.experts.5.up_proj.weight"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_has_its_checkpoints_keys(volume, client, family):
    model = tiny_model(family)
    volume.share("m", model).publish(1)
    assert_published(client, "m", checkpoint_of(model))


def test_a_loaded_model_has_the_keys_that_it_was_loaded_from(volume, client, tmp_path):
    model = tiny_model("mixtral")
    model.save_pretrained(tmp_path)
    volume.share("m", volume.adopt(type(model).from_pretrained(tmp_path))).publish(1)
    assert_published(client, "m", checkpoint_of(model))


def test_the_manuals_example_runs():
    names = {}
    exec(block_named("trainers.md#transformers:python").text, names)
    assert_same(names["worker"].state_dict(), names["trainer"].state_dict())


def test_a_state_dict_keeps_the_live_names(volume, client):
    state = tiny_model("mixtral").state_dict()
    volume.share("m", state).publish(1)
    assert_published(client, "m", state)


def test_experts_are_served_in_place(volume, client):
    model = tiny_model("qwen3_moe")
    stacked = model.model.layers[1].mlp.experts.gate_up_proj
    share = volume.share("m", model)
    share.publish(1)
    with torch.no_grad():
        stacked[5, 12:] += 1
    with pytest.raises(sw.VerifyFailed, match="was changed"):
        client.get(f"m/{UP}")
    share.publish(2)
    assert identical(client.get(f"m/{UP}"), stacked[5, 12:])

    stacked.grad = torch.ones_like(stacked)
    torch.optim.SGD([stacked], lr=1).step()
    assert share.version is None
    stacked.data = stacked.data + 1
    share.publish(3)
    assert identical(client.get(f"m/{UP}"), stacked[5, 12:])


def wrap_model(model):
    layers = model.model.language_model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    model.model.vision_tower = checkpoint_wrapper(model.model.vision_tower)
    return torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="eager")


def publish_shards(address, family, how):
    model = tiny_model(family)
    checkpoint = checkpoint_of(model)
    model = wrap_model(model) if how == "wrapped" else sharded_model(model, how)
    with sw.Volume(address) as volume, sw.Client(address) as client:
        with no_gather():
            volume.share("m", model, rank=dist.get_rank(), world_size=4).publish(1)
        assert_published(client, "m", checkpoint)
        dist.barrier()


@pytest.mark.parametrize(
    ("family", "how"),
    [
        ("qwen3_moe", 0),
        ("qwen3_moe", 1),
        ("mixtral", 2),
        ("mixtral", "hybrid"),
        ("qwen3_vl_moe", 0),
        ("llava", 0),
        ("llava", "wrapped"),
    ],
)
def test_shards_and_wrappers_change_no_key(ranks, registry, family, how):
    ranks.run(publish_shards, registry.address, family, how)


def change_a_sharded_expert(address):
    model = sharded_model(tiny_model("qwen3_moe"), 1)
    with sw.Volume(address) as volume, sw.Client(address) as client:
        volume.share("m", model, rank=dist.get_rank(), world_size=4).publish(1)
        with torch.no_grad():
            model.model.layers[1].mlp.experts.gate_up_proj.mul_(2)
        dist.barrier()
        with pytest.raises(sw.VerifyFailed, match=r"experts.*was changed"):
            client.get(f"m/{UP}")
        dist.barrier()


def test_a_change_to_sharded_experts_is_noticed(ranks, registry):
    ranks.run(change_a_sharded_expert, registry.address)


@pytest.mark.parametrize(
    ("overrides", "kept"),
    [
        ({"*.mlp.gate.weight": None}, r"moe\.gate"),
        ({"*.block_sparse_moe.gate.weight": None}, r"moe\.gate"),
        ({"*.experts.gate_up_proj": None}, r"\.w[13]\."),
        ({"model.layers.1.mlp.experts.down_proj": None}, r"layers\.1\..*\.w2\."),
        ({"*.1.mlp.*": None, "*.experts.*.w2.weight": torch.bfloat16}, r"s\.1\.block(?!.*w2)"),
    ],
)
def test_an_override_may_name_either_tensor(volume, client, overrides, kept):
    model = tiny_model("mixtral")
    volume.share("m", model, dtype=torch.bfloat16, dtype_overrides=overrides).publish(1)
    saved = checkpoint_of(model)
    assert_published(
        client, "m", {key: t if re.search(kept, key) else t.bfloat16() for key, t in saved.items()}
    )


def test_an_override_that_matches_neither_is_refused(volume):
    with pytest.raises(sw.InvalidArgument, match=r"'\*\.router' in dtype_overrides matches no key"):
        volume.share("m", tiny_model("mixtral"), dtype_overrides={"*.router": None})
