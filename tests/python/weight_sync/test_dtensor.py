"""Real DTensors on four ranks, as sources and as destinations."""

import contextlib
import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import shardwire as sw
from tensors import identical, numbered

LAYOUTS = [
    (shape, placements)
    for shape in [(2,), (4,), (2, 2)]
    for placements in itertools.product([Shard(0), Shard(1), Replicate()], repeat=len(shape))
]


@functools.cache
def mesh_of(shape):
    """The mesh (2,) leaves two ranks outside."""
    if shape == (2,):
        return DeviceMesh("cpu", [3, 1])
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[: len(shape)])


def spread(whole, shape, placements):
    return distribute_tensor(whole.clone(), mesh_of(shape), placements, src_data_rank=None)


@contextlib.contextmanager
def connected(address):
    with sw.Volume(address) as volume, sw.Client(address) as client:
        yield volume, client
        dist.barrier()


def share_from_all(volume, parts):
    share = volume.share("model", parts, rank=dist.get_rank(), world_size=4)
    share.publish(1)
    return share


def reshard_every_pair(address, shape):
    whole = numbered(*shape, start=1)
    wrong, pairs = [], 0
    with connected(address) as (volume, client):
        sources = {str(layout): spread(whole, *layout) for layout in LAYOUTS}
        share = share_from_all(volume, sources)
        for layout in LAYOUTS:
            outs = {key: spread(torch.zeros(shape), *layout) for key in sources}
            client.subscribe("model", outs).pull(version=share.version)
            expected = spread(whole, *layout).to_local()
            pairs += len(outs)
            wrong += [
                (key, layout)
                for key, out in outs.items()
                if not identical(out.to_local(), expected)
            ]
        wrong += [key for key in sources if not identical(client.get(f"model/{key}"), whole)]
    return pairs, wrong


@pytest.mark.parametrize("shape", [(8, 12), (7, 9), (5, 3), (1, 1)], ids=str)
def test_every_layout_reshards_to_every_other(ranks, registry, shape):
    assert ranks.run(reshard_every_pair, registry.address, shape) == [(15 * 15, [])] * 4


def put_and_get(address, shape, mesh, placements):
    whole = numbered(*shape, start=1)
    mine = spread(whole, mesh, placements).requires_grad_()
    with connected(address) as (volume, client):
        volume.put("w", mine)
        client.wait("w")
        got, out = client.get("w"), spread(torch.zeros(shape), mesh, placements)
        assert client.get("w", out=out) is out
    return identical(got, whole), got.requires_grad, identical(out.to_local(), mine.to_local())


@pytest.mark.parametrize(
    ("shape", "mesh", "placements"),
    [
        ((5, 3), (4,), [Shard(-1)]),
        ((16, 3), (4,), [_StridedShard(0, split_factor=2)]),
        ((3, 13), (2,), [_StridedShard(1, split_factor=3)]),
        ((8, 3), (2, 2), [_StridedShard(0, split_factor=2), Shard(0)]),
        ((24, 2), (2, 2), [_StridedShard(0, split_factor=3), _StridedShard(0, split_factor=2)]),
    ],
    ids=str,
)
def test_put_and_get(ranks, registry, shape, mesh, placements):
    results = ranks.run(put_and_get, registry.address, shape, mesh, placements)
    assert results == [(True, True, True)] * 4


def read_into_empty_shards(address):
    whole = numbered(5, 3, start=1)
    with (
        connected(address) as (volume, client),
        share_from_all(volume, {"w": spread(whole, (4,), [Shard(0)])}),
    ):
        got = {}
        for count in (2, 8):
            got[count] = []
            for reader in range(count):
                mine = sw.MeshSlice((count,), ["S(0)"], (reader,))
                got[count].append(torch.zeros(sw.local_shape(mine, (5, 3))))
                client.subscribe("model", [sw.Part("w", got[count][-1], mine)]).pull()
        dist.barrier()
    return [identical(torch.cat(pieces), whole) for pieces in got.values()], len(got[8][-1])


def test_empty_shards_publish_and_read(ranks, registry):
    assert ranks.run(read_into_empty_shards, registry.address) == [([True, True], 0)] * 4


def wrapped(model, style):
    model = copy.deepcopy(model)
    mesh = mesh_of((4,) if style == "fsdp" else (2, 2))
    if style == "fsdp+tp":
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        mesh = mesh["dp"]
    return fully_shard(model, mesh=mesh)


def sync_wrapped(address, source_style, destination_style, width):
    torch.manual_seed(0)
    plain, other = (nn.Sequential(nn.Linear(3, width), nn.Linear(width, 5)) for _ in range(2))
    trainer, worker = wrapped(plain, source_style), wrapped(other, destination_style)
    with connected(address) as (volume, client):
        share = share_from_all(volume, trainer)
        client.subscribe("model", other).pull()
        subscription = client.subscribe("model", worker)
        gathered = [identical(other.state_dict()[key], w) for key, w in plain.state_dict().items()]
        dist.barrier()

        with torch.no_grad(), share.update(2):
            for parameter in itertools.chain(trainer.parameters(), plain.parameters()):
                parameter.mul_(2)
        subscription.pull(version=2)
    expected = wrapped(plain, destination_style).state_dict()
    state = worker.state_dict()
    return gathered + [identical(state[key].to_local(), expected[key].to_local()) for key in state]


@pytest.mark.parametrize("width", [8, 5, 7])
@pytest.mark.parametrize(
    ("source", "destination"), [("fsdp", "hsdp"), ("hsdp", "fsdp+tp"), ("fsdp+tp", "fsdp")]
)
def test_fsdp_modules(ranks, registry, source, destination, width):
    assert ranks.run(sync_wrapped, registry.address, source, destination, width) == [[True] * 8] * 4


def sync_after_forward(address):
    torch.manual_seed(0)
    plain, other = nn.Linear(3, 5), nn.Linear(3, 5)
    trainer, worker = wrapped(plain, "fsdp"), wrapped(other, "fsdp")
    inputs = torch.randn(2, 3)
    with connected(address) as (volume, client), torch.no_grad():
        # With no backward pass, this leaves each root's parameters whole.
        trainer(inputs), worker(inputs)
        share = share_from_all(volume, trainer)
        client.subscribe("model", worker).pull(version=share.version)
        rows = [shard.local_shape[0] for shard in client.info("model/weight").shards]
        return identical(worker(inputs), plain(inputs)), sorted(rows)


def test_a_module_is_seen_in_its_sharded_form(ranks, registry):
    assert ranks.run(sync_after_forward, registry.address) == [(True, [0, 1, 2, 2])] * 4


def put_with_shard_order(address):
    whole, mesh = numbered(7, 2), mesh_of((2, 2))
    dp, tp = mesh.get_coordinate()
    usual = spread(whole, (2, 2), [Shard(0), Shard(0)])._spec
    spec = DTensorSpec(mesh, usual.placements, usual.tensor_meta, (ShardOrderEntry(0, (1, 0)),))
    with connected(address) as (volume, client):
        volume.put("w", DTensor(whole.chunk(2)[tp].chunk(2)[dp], spec, requires_grad=False))
        client.wait("w")
        return identical(client.get("w"), whole)


def test_a_shard_order_is_honoured(ranks, registry):
    assert ranks.run(put_with_shard_order, registry.address) == [True] * 4


def misuse(address):
    mesh = mesh_of((4,))
    even = spread(numbered(8, 2), (4,), [Shard(0)])
    lying = DTensor.from_local(numbered(3, 2), mesh, [Shard(0)], shape=(8, 2), stride=(2, 1))
    with connected(address) as (volume, client):
        with pytest.raises(sw.InvalidArgument, match="Partial"):
            volume.put("w", DTensor.from_local(numbered(2), mesh, [Partial()]))
        with pytest.raises(sw.InvalidArgument, match=r"has shape \[3, 2\]"):
            volume.put("w", lying)
        with pytest.raises(sw.InvalidArgument, match="to_local"):
            sw.layouts.sharded("w", even, dim=0, rank=0, world_size=1)
        volume.put("w", even)
        client.wait("w")
        with pytest.raises(sw.InvalidArgument, match="placements are its slice"):
            client.get("w", out=even, slice=sw.Slice((0, 0), (2, 2)))
        with pytest.raises(sw.InvalidArgument, match=r"has shape \[3, 2\]"):
            client.get("w", out=lying)
        with pytest.raises(sw.InvalidArgument, match="global shape"):
            client.get("w", out=spread(numbered(7, 2), (4,), [Shard(0)]))
        return client.keys()


def test_misuse_is_refused(ranks, registry):
    assert ranks.run(misuse, registry.address) == [["w"]] * 4
