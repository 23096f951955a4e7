"""Tensors that are not what they seem: FSDP's gathered copies, ZeRO-3, ShardedTensor, torchao."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardwire as sw
from tensors import identical, numbered

BATCH = torch.ones(2, 16)


def mlp(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 15))


def sharded(model):
    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (4,)), reshard_after_forward=False)


def use_gathered_parameters(address):
    model = sharded(mlp(0))
    with torch.no_grad():
        model(BATCH)
    gathered = dict(model.named_parameters())
    with sw.Volume(address) as volume, sw.Client(address) as client:
        for call in (
            lambda: volume.share("gathered", gathered),
            lambda: volume.share("gathered", lambda: {"rows": gathered["0.weight"][:2]}),
            lambda: volume.put_batch(gathered, copy=False),
            lambda: client.subscribe("gathered", gathered),
        ):
            with pytest.raises(sw.InvalidArgument, match=r"FSDP has gathered.*the module itself"):
                call()
        volume.put(f"copy{dist.get_rank()}", gathered["0.weight"])
        assert identical(client.get(f"copy{dist.get_rank()}"), mlp(0)[0].weight)


def test_fsdps_gathered_parameters_are_only_ever_copied(ranks, registry):
    ranks.run(use_gathered_parameters, registry.address)


def follow_with_fsdp(address, how):
    worker = sharded(mlp(9))
    state = worker.state_dict()
    with sw.Client(address) as client, torch.no_grad():
        policy = client.subscribe("m", worker if how == "module" else state)
        for version in (1, 2):
            if how == "prefetched":
                worker.reshard()
                worker.unshard(async_op=True)
            else:
                worker(BATCH)
            if how == "polled":
                pulling = policy.pull_async(version=version)
                assert pulling.done(timeout=60)
            elif how == "get":
                client.get_batch({f"v{version}.{key}": value for key, value in state.items()})
            else:
                policy.pull(version=version)
            assert torch.allclose(worker(BATCH), mlp(version)(BATCH))


@pytest.mark.parametrize("how", ["module", "state_dict", "get", "prefetched", "polled"])
def test_an_fsdp_worker_computes_with_what_it_pulled(ranks, registry, volume, how):
    trainer = mlp(1)
    share = volume.share("m", trainer, copy=True)
    for version in (1, 2):
        trainer.load_state_dict(mlp(version).state_dict())
        share.publish(version)
        volume.put_batch({f"v{version}": trainer.state_dict()})
    ranks.run(follow_with_fsdp, registry.address, how)


def partitioned(model):
    """As DeepSpeed's ZeRO-3 leaves parameters between steps. Small ones stay gathered."""
    for parameter in model.parameters():
        size = -(-parameter.numel() // 4)
        padded = nn.functional.pad(parameter.detach().flatten(), (0, 4 * size - parameter.numel()))
        parameter.ds_tensor = padded.chunk(4)[dist.get_rank()].clone()
        parameter.ds_shape, parameter.ds_numel = parameter.shape, parameter.numel()
        parameter.ds_process_group = dist.group.WORLD
        if parameter.numel() > 100:
            parameter.data = torch.empty(0)
    return model


def sync_partitions(address):
    trainer, worker, whole = partitioned(mlp(0)), partitioned(mlp(1)), mlp(2)
    with sw.Volume(address) as volume, sw.Client(address) as client:
        with pytest.raises(sw.InvalidArgument, match=r"'0\.weight' is empty.*ZeRO-3"):
            volume.share("m", trainer.state_dict())
        volume.share("m", trainer, rank=dist.get_rank(), world_size=4).publish(1)
        client.subscribe("m", whole).pull()
        client.subscribe("m", dict(worker.named_parameters())).pull()
        dist.barrier()
    assert torch.equal(whole(BATCH), mlp(0)(BATCH))
    for got, wanted in zip(worker.parameters(), trainer.parameters(), strict=True):
        assert identical(got.ds_tensor, wanted.ds_tensor)
        assert identical(got, wanted)


def test_zero3_partitions_are_flat_slices(ranks, registry):
    ranks.run(sync_partitions, registry.address)


def sync_sharded_tensors(address):
    from torch.distributed._shard.sharded_tensor import Shard, init_from_local_shards

    rank, whole = dist.get_rank(), numbered(8, 4)
    rows = [
        Shard.from_tensor_and_offsets(whole[row : row + 1].clone(), [row, 0], rank)
        for row in (rank, rank + 4)
    ]
    column = [Shard.from_tensor_and_offsets(torch.zeros(8, 1), [0, rank], rank)]
    with sw.Volume(address) as volume, sw.Client(address) as client:
        source = {"w": init_from_local_shards(rows, 8, 4)}
        volume.share("m", source, rank=rank, world_size=4).publish(1)
        client.subscribe("m", {"w": init_from_local_shards(column, 8, 4)}).pull()
        dist.barrier()
    assert identical(column[0].tensor, whole[:, rank : rank + 1])


def test_sharded_tensors_bring_their_own_slices(ranks, registry):
    ranks.run(sync_sharded_tensors, registry.address)


def for_float8_training(seed):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.manual_seed(seed)
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return convert_to_float8_training(nn.Sequential(nn.Linear(16, 32)), config=config)


def sync_float8_training(address):
    mesh = dist.init_device_mesh("cpu", (4,))
    trainer, worker = fully_shard(for_float8_training(0), mesh=mesh), for_float8_training(1)
    worker[0].weight._precomputed_scale = torch.ones(())
    with sw.Volume(address) as volume, sw.Client(address) as client:
        volume.share("m", trainer, rank=dist.get_rank(), world_size=4).publish(1)
        client.subscribe("m", worker).pull()
        dist.barrier()
    assert identical(worker[0].weight._tensor, for_float8_training(0)[0].weight._tensor)
    assert worker[0].weight._precomputed_scale is None


def test_torchaos_training_weights_move_as_their_values(ranks, registry):
    pytest.importorskip("torchao", reason="torchao is not installed")
    ranks.run(sync_float8_training, registry.address)


def change_a_shard(address):
    torch.manual_seed(0)
    trainer = sharded(nn.Linear(2048, 2047))
    with sw.Volume(address) as volume, sw.Client(address) as client:
        share = volume.share("m", trainer, rank=dist.get_rank(), world_size=4)
        share.publish(1)
        trainer(torch.ones(2048)).sum().backward()
        assert share.version == 1
        torch.optim.SGD(trainer.parameters(), lr=0.1).step()
        assert share.version is None
        share.publish(2)
        with torch.no_grad():
            trainer.weight.clamp_(max=trainer.weight.to_local().max().item() - 1e-9)
        dist.barrier()
        with pytest.raises(sw.VerifyFailed, match="'weight' was changed"):
            client.get("m/weight")
        dist.barrier()


def test_changes_to_a_dtensor_are_noticed(ranks, registry):
    ranks.run(change_a_shard, registry.address)
