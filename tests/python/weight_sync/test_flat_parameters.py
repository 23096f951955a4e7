"""FSDP1's shards are published where they lie."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy

import shardwire as sw
from pretrained import TOKENS, assert_published, checkpoint_of, fsdp1, no_gather, tiny_model


def step(model):
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.zero_grad()


def train_and_publish(address, family, options):
    whole, model = tiny_model(family), fsdp1(tiny_model(family), **options)
    with sw.Volume(address) as volume, sw.Client(address) as client:
        with no_gather():
            share = volume.share("m", model, rank=dist.get_rank(), world_size=4)
        for version in (1, 2):
            with no_gather():
                share.publish(version)
            whole.load_state_dict(model.state_dict())
            with torch.no_grad():
                model(TOKENS)  # The root stays gathered after this.
            assert_published(client, "m", checkpoint_of(whole))
            dist.barrier()
            step(model)
            assert share.version is None


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {"use_orig_params": False}),
        ("mixtral", {"use_orig_params": True}),
        ("llama", {"use_orig_params": False, "mixed_precision": MixedPrecision(torch.bfloat16)}),
        ("llama", {"use_orig_params": True, "sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}),
    ],
)
def test_a_trainer_publishes_its_checkpoint_with_no_gather(ranks, registry, family, options):
    ranks.run(train_and_publish, registry.address, family, options)


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 63), nn.BatchNorm1d(63), nn.Linear(63, 2))


def change_a_shard(address, use_orig_params):
    whole, model = normed(), normed()
    halved = MixedPrecision(buffer_dtype=torch.bfloat16)
    options = {"ignored_states": [model[2]], "mixed_precision": halved, "auto_wrap_policy": None}
    model = fsdp1(model, use_orig_params=use_orig_params, **options)
    with FullyShardedDataParallel.summon_full_params(model):
        pass  # Sets FSDP up, which casts the buffers.
    assert model.module[1].running_mean.dtype == torch.bfloat16
    with sw.Volume(address) as volume, sw.Client(address) as client:
        volume.share("m", model, rank=dist.get_rank(), world_size=4).publish(1)
        assert_published(client, "m", whole.state_dict())
        dist.barrier()
        with torch.no_grad():
            next(model.parameters()).add_(1)
        dist.barrier()
        with pytest.raises(sw.VerifyFailed, match="was changed"):
            client.get("m/0.weight")
        dist.barrier()


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_any_module_is_published_whole_and_watched(ranks, registry, use_orig_params):
    ranks.run(change_a_shard, registry.address, use_orig_params)


def publish_alone(address):
    model, name = fsdp1(normed()), f"rank{dist.get_rank()}"
    with sw.Volume(address) as volume, sw.Client(address) as client:
        with pytest.warns(UserWarning, match="gives copies"):
            volume.share(name, model).publish(1)
        assert_published(client, name, normed().state_dict())
    with pytest.raises(AssertionError), no_gather():  # The other tests' check does see a gather.
        model.state_dict()


def test_a_lone_trainer_gathers(ranks, registry):
    ranks.run(publish_alone, registry.address)
