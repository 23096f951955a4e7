"""Blocks that straddle four real ranks."""

import contextlib
import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import shardwire as sw
from fp8_reference import differences, quantized_state, varied


@contextlib.contextmanager
def connected(address):
    with sw.Volume(address) as volume, sw.Client(address) as client:
        yield volume, client
        dist.barrier()


def publish(volume, parts, **options):
    """Returns the share, and the number of collectives that the publish took."""
    options = {"rank": dist.get_rank(), "world_size": 4, "quantize": sw.BlockFP8("*")} | options
    share = volume.share("model", parts, **options)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        share.publish(1)
    dist.barrier()
    return share, all_reduce.call_count


def spread(whole, mesh, placements):
    return distribute_tensor(whole.clone(), mesh, placements, src_data_rank=None)


def every_placement(address):
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    cuts = [Shard(0), Shard(1), Replicate()]
    cases = [
        *((shape, line, [cut]) for shape in [(300, 260), (3, 5)] for cut in cuts),
        *(((270, 300), square, pair) for pair in itertools.product(cuts, repeat=2)),
        ((400, 40), square, [_StridedShard(0, split_factor=2), Shard(0)]),
        ((3, 200, 130), square, [Shard(1), Shard(0)]),
    ]
    whole = {f"w{n}": varied(*case[0], seed=n) for n, case in enumerate(cases)}
    state = {key: spread(whole[key], *case[1:]) for key, case in zip(whole, cases, strict=True)}
    with connected(address) as (volume, client):
        _, collectives = publish(volume, state)
        return collectives, differences(client, "model", quantized_state(whole, whole))


def test_every_placement_takes_one_collective(ranks, registry):
    assert ranks.run(every_placement, registry.address) == [(1, [])] * 4


def whole_blocks(address):
    whole = {"w": varied(512, 130)}
    state = {"w": spread(whole["w"], init_device_mesh("cpu", (4,)), [Shard(0)])}
    with connected(address) as (volume, client):
        _, collectives = publish(volume, state)
        return collectives, differences(client, "model", quantized_state(whole, whole))


def test_shards_of_whole_blocks_take_none(ranks, registry):
    assert ranks.run(whole_blocks, registry.address) == [(0, [])] * 4


def train(address, kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(136, 200), nn.ReLU(), nn.Linear(200, 136))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    if kind == "fsdp+tp":
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"] if kind == "fsdp+tp" else mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with connected(address) as (volume, client):
        share, _ = publish(volume, model, quantize=sw.BlockFP8())
        model(torch.ones(2, 136)).sum().backward()
        with share.update(2):
            optimizer.step()
        whole = {key: each.full_tensor() for key, each in model.state_dict().items()}
        dist.barrier()
        return differences(client, "model", quantized_state(whole, ["0.weight", "2.weight"]))


@pytest.mark.parametrize("kind", ["hsdp", "fsdp+tp"])
def test_a_model_is_quantised_after_a_step(ranks, registry, kind):
    assert ranks.run(train, registry.address, kind) == [[]] * 4


def pipeline(address):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    whole = {f"stage{n}": varied(100 + n, 20, seed=n) for n in (0, 1)}
    key = f"stage{mesh['pp'].get_local_rank()}"
    state = {key: spread(whole[key], mesh["dp"], [Shard(0)])}
    with connected(address) as (volume, client):
        _, collectives = publish(volume, state, quantize=sw.BlockFP8(list(whole)))
        return collectives, differences(client, "model", quantized_state(whole, whole))


def test_pipeline_stages_exchange_within_their_meshes(ranks, registry):
    assert ranks.run(pipeline, registry.address) == [(1, [])] * 4


def one_replica(address):
    mesh = init_device_mesh("cpu", (2, 2))
    whole = {"w": varied(100, 20)}
    state = {"w": spread(whole["w"], mesh, [Replicate(), Shard(0)])}
    with connected(address) as (volume, client):
        if dist.get_rank() < 2:
            publish(volume, state, world_size=2)
        else:
            dist.barrier()
        return differences(client, "model", quantized_state(whole, whole))


def test_one_replica_may_publish_alone(ranks, registry):
    assert ranks.run(one_replica, registry.address) == [[]] * 4


def flat_shards(address):
    whole = {"a": varied(130, 70), "b": varied(2, 140, 129, seed=1)}
    flat = torch.cat([each.flatten() for each in whole.values()])
    held = sw.layouts.chunk(len(flat), rank=dist.get_rank(), world_size=4)
    shapes = {key: each.shape for key, each in whole.items()}
    parts = sw.layouts.flat_buffer(shapes, flat[held.start : held.stop], start=held.start)
    with connected(address) as (volume, client):
        with pytest.raises(sw.InvalidArgument, match="a group of all the ranks"):
            publish(volume, parts)
        publish(volume, parts, group=dist.group.WORLD)
        return differences(client, "model", quantized_state(whole, whole))


def test_plain_shards_need_a_group(ranks, registry):
    assert ranks.run(flat_shards, registry.address) == [[]] * 4


def diverge(address):
    whole = {"good": varied(40, 8), "bad": varied(40, 8, seed=1)}
    mesh = init_device_mesh("cpu", (4,))
    state = {key: spread(each, mesh, [Shard(0)]) for key, each in whole.items()}
    with connected(address) as (volume, client):
        share, _ = publish(volume, state, copy=True)
        if dist.get_rank() == 2:
            state["bad"].to_local()[3, 3] = math.nan
        with pytest.raises(sw.InvalidArgument, match="'bad': it has a NaN"):
            share.publish(2)
        kept = share.version, differences(client, "model", quantized_state(whole, whole))
        dist.barrier()
        state["bad"].to_local().zero_()
        share.publish(2)
        return kept, share.version


def test_a_nan_on_one_rank_fails_all_and_leaves_the_last_snapshot(ranks, registry):
    assert ranks.run(diverge, registry.address) == [((1, []), 2)] * 4


def wrap_late(address):
    whole = {"w": varied(100, 20)}
    state = dict(whole)
    with connected(address) as (volume, client):
        share, _ = publish(volume, lambda: state)
        state["w"] = spread(whole["w"], init_device_mesh("cpu", (4,)), [Shard(0)])
        share.publish(2)
        dist.barrier()
        return differences(client, "model", quantized_state(whole, whole))


def test_a_model_may_be_sharded_after_it_was_shared(ranks, registry):
    assert ranks.run(wrap_late, registry.address) == [[]] * 4
