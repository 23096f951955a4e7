"""Ranks that hold the same part of a key."""

import pytest
import torch
from torch import nn

import shardwire as sw
from tensors import identical


def publish_all(new_volume, parts_by_rank, **options):
    shares = [
        new_volume().share("m", parts, rank=rank, world_size=len(parts_by_rank), **options)
        for rank, parts in enumerate(parts_by_rank)
    ]
    for share in shares:
        share.publish(1)
    return shares


def model(seed=0):
    torch.manual_seed(seed)
    return {f"layer{i}.weight": torch.randn(600, 200) for i in range(5)}


@pytest.mark.parametrize("options", [{}, {"copy": True}], ids=str)
@pytest.mark.parametrize("odd", [1, 3])
def test_a_key_that_differs_is_named_with_two_ranks(new_volume, client, odd, options):
    replicas, out = [model() for _ in range(4)], model(seed=1)
    replicas[odd]["layer3.weight"] += 1e-3
    _shares = publish_all(new_volume, replicas, **options)
    with pytest.raises(sw.VerifyFailed, match=f"rank 0 and rank {odd} .*'layer3.weight'") as caught:
        client.subscribe("m", out).pull()
    assert not caught.value.partial
    assert identical(client.get("m/layer0.weight"), replicas[0]["layer0.weight"])


def test_keys_that_ranks_have_swapped_differ(new_volume, client):
    first, second = torch.randn(2, 64)
    _shares = publish_all(new_volume, [{"a": first, "b": second}, {"a": second, "b": first}])
    with pytest.raises(sw.VerifyFailed, match="'a'"):
        client.fetch(["m/a", "m/b"])


def test_pipeline_stages_with_one_numbering_are_refused(new_volume, client):
    stages = [nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth))) for depth in (3, 2)]
    _shares = publish_all(new_volume, stages)
    with pytest.raises(sw.VerifyFailed, match="pipeline stages"):
        client.subscribe("m", nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))).pull()


def layouts_of(whole):
    """Replicas of all or part of a tensor, each laid out in another way."""
    shape = tuple(whole.shape)
    return {
        "the same": sw.Part("w", whole.clone()),
        "transposed": sw.Part("w", whole.T.contiguous().T),
        "a box": sw.Part("w", whole[100:, 50:].clone(), sw.Slice((100, 50), (2900, 150)), shape),
        "flat": sw.Part("w", whole.flatten()[777:].clone(), sw.FlatSlice(777, 600000), shape),
    }


@pytest.mark.parametrize("layout", ["the same", "transposed", "a box", "flat"])
def test_any_two_layouts_are_compared(new_volume, client, layout):
    whole, out = torch.randn(3000, 200), torch.zeros(3000, 200)
    replica = layouts_of(whole)[layout]
    shares = publish_all(new_volume, [{"w": whole}, replica])
    policy = client.subscribe("m", {"w": out})
    policy.pull(verify=True)
    assert identical(out, whole)

    def publish(version, change):
        shares[0].publish(version)
        with shares[1].update(version):
            change(replica.tensor)

    middle = tuple(size // 2 + 3 for size in replica.tensor.shape)
    publish(2, lambda tensor: tensor.view(torch.int32)[middle].bitwise_xor_(1))
    with pytest.raises(sw.VerifyFailed, match=r"rank 0 and rank 1 .*'w'"):
        policy.pull(verify=True)
    publish(3, lambda tensor: tensor.mul_(1.001))
    with pytest.raises(sw.VerifyFailed, match=r"rank 0 and rank 1 .*'w'"):
        policy.pull()


def test_a_replica_that_has_begun_its_next_step_is_still_compared(new_volume, client):
    halves = [
        sw.layouts.sharded("w", torch.randn(2), dim=0, rank=half, world_size=2)
        for half in (0, 1, 1)
    ]
    shares = publish_all(new_volume, halves)
    shares[2].retract()
    with pytest.raises(sw.VerifyFailed, match="rank 1 and rank 2"):
        client.get("m/w", slice=sw.Slice((0,), (2,)))


def test_shards_that_were_put_are_compared(new_volume, client):
    volumes = [new_volume(), new_volume()]
    for volume in volumes:
        volume.put("w", torch.randn(8), version=1)
    with pytest.raises(sw.VerifyFailed, match=f"the volume at {volumes[1].address}"):
        client.get("w")


@pytest.mark.parametrize("given", [lambda model: model, lambda model: model.state_dict()])
def test_buffers_come_from_the_lowest_rank(registry, new_volume, given):
    replicas = [nn.BatchNorm1d(4) for _ in range(3)]
    for rank, replica in enumerate(replicas):
        replica(torch.randn(8, 4) + rank)
    _shares = publish_all(new_volume, [given(replica) for replica in replicas])
    expected = replicas[0].running_mean.clone()
    replicas[0](torch.randn(8, 4))
    for _ in range(12):
        with sw.Client(registry.address) as client:
            worker = nn.BatchNorm1d(4)
            client.subscribe("m", worker).pull(verify=True)
        assert identical(worker.running_mean, expected)


def test_small_replicas_are_compared_whole(new_volume, client):
    replicas = [{"w": torch.ones(64, 64)} for _ in range(2)]
    replicas[1]["w"][30, 30] = 0
    _shares = publish_all(new_volume, replicas)
    with pytest.raises(sw.VerifyFailed, match="rank 0 and rank 1"):
        client.get("m/w")


def test_weights_that_are_kept_in_buffers_must_agree(new_volume, client):
    replicas = [nn.Module(), nn.Module()]
    for rank, replica in enumerate(replicas):
        replica.register_buffer("qweight", torch.full((4,), rank))
    _shares = publish_all(new_volume, replicas)
    with pytest.raises(sw.VerifyFailed, match="'qweight'"):
        client.get("m/qweight")
