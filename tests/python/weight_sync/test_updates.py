"""Deltas and staging, as far as Python and PyTorch have a part in them."""

import asyncio

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardwire as sw


def model():
    return torch.nn.Sequential(torch.nn.Linear(256, 128), torch.nn.BatchNorm1d(128))


def step(trainer, optimizer):
    trainer(torch.randn(8, 256)).square().mul(torch.rand(128)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def state_in(dtype, module):
    state = module.state_dict()
    return {k: v.to(dtype) if v.is_floating_point() else v.clone() for k, v in state.items()}


def assert_holds(module, state):
    torch.testing.assert_close(dict(module.state_dict()), state, rtol=0, atol=0)


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("stages", [False, True])
def test_adam_steps_arrive_as_small_exact_deltas(volume, client, copy, stages):
    torch.manual_seed(0)
    trainer, worker = model(), model().bfloat16()
    optimizer = torch.optim.Adam(trainer.parameters(), lr=1e-6)
    weights = volume.share("model", trainer, dtype=torch.bfloat16, delta=True, copy=copy)
    weights.publish(0)
    policy = client.subscribe("model", worker)
    policy.pull()
    for version in (1, 2, 3):
        step(trainer, optimizer)
        assert weights.version == version - 1
        weights.publish(version)
        report = policy.stage() if stages else policy.pull()
        if stages:
            assert policy.commit() == version
        assert report.method == "delta"
        assert 0 < report.wire_bytes < 0.06 * report.useful_bytes
        assert_holds(worker, state_in(torch.bfloat16, trainer))
    assert f"slowest source: {volume.address}, at " in report.explain()
    assert report.slowest_bytes_per_second == report.wire_bytes / report.sources[0].seconds


def test_a_write_that_torch_does_not_count_is_repaired(volume, client):
    trainer, worker = model(), model()
    volume.share("model", trainer).publish(1)
    policy = client.subscribe("model", worker)
    whole = policy.pull().wire_bytes
    assert policy.pull().wire_bytes == 0
    worker[0].weight.data.view(torch.int32)[77, 5] ^= 1
    assert policy.pull().wire_bytes > 0
    assert_holds(worker, state_in(torch.float32, trainer))
    assert policy.pull(whole=True).wire_bytes == whole


def test_autograd_sees_the_commit_and_not_the_stage(volume, client):
    trainer, worker = model(), model()
    volume.share("model", trainer).publish(1)
    policy = client.subscribe("model", worker)
    old = state_in(torch.float32, worker.eval())
    losses = [worker(torch.ones(2, 256, requires_grad=True)).sum() for _ in range(2)]

    async def stage():
        return await policy.stage_async(memory="host")

    assert asyncio.run(stage()).version == policy.staged_version == 1
    assert policy.version is None
    assert_holds(worker, old)
    losses[0].backward()
    policy.commit()
    assert (policy.version, policy.staged_version) == (1, None)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        losses[1].backward()


def test_a_commit_follows_parameters_that_got_other_memory(volume, client):
    trainer, worker = model(), model()
    volume.share("model", trainer).publish(1)
    seen = []
    policy = client.subscribe("model", worker, before_write=seen.append)
    policy.stage()
    for parameter in worker.parameters():
        parameter.data = parameter.data.clone()
    assert not seen
    policy.commit()
    assert seen == [()]
    assert_holds(worker, state_in(torch.float32, trainer))
    policy.stage()
    worker.half()
    with pytest.raises(sw.InvalidArgument, match="stage again"):
        policy.commit()


@pytest.mark.parametrize("memory", ["gpu", "Host", None, 1, ["host"]])
def test_an_unknown_memory_is_refused(client, memory):
    with pytest.raises(sw.InvalidArgument, match="'device', 'host' or 'pinned'"):
        client.subscribe("model", model()).stage(memory=memory)


def stage_into_fsdp(address):
    worker = fully_shard(
        torch.nn.Linear(256, 128), mesh=init_device_mesh("cpu", (4,)), reshard_after_forward=False
    )
    with sw.Client(address) as client, torch.no_grad():
        policy = client.subscribe("model", worker)
        memory = "disk" if dist.get_rank() == 2 else "device"
        with pytest.raises(sw.InvalidArgument):
            policy.stage(group=dist.group.WORLD, memory=memory)
        policy.stage(group=dist.group.WORLD)
        worker(torch.ones(256))  # It keeps a gathered copy of the old weights.
        policy.commit()
        return worker(torch.ones(256)).tolist()


def test_an_fsdp_worker_stages_as_a_group_and_uses_what_it_commits(ranks, registry, volume):
    trainer = torch.nn.Linear(256, 128)
    volume.share("model", trainer).publish(1)
    for output in ranks.run(stage_into_fsdp, registry.address):
        torch.testing.assert_close(torch.tensor(output), trainer(torch.ones(256)).detach())
