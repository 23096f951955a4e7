"""pull(group=...) and bootstrap(), over torch.distributed."""

import itertools
import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import shardwire as sw
from shardwire._group import collective_device


def pull_together(address, rounds):
    mesh = init_device_mesh("cpu", (4,))
    out, seen = torch.zeros(1000), []
    with sw.Client(address) as client:
        subscription = client.subscribe("model", {"w": out})
        for _ in range(rounds):
            newer = seen[-1] + 1 if seen else 0
            if len(seen) % 2 == 0:
                report = subscription.pull(min_version=newer, group=dist.group.WORLD)
            else:
                report = subscription.pull_async(min_version=newer, group=mesh).wait()
            assert (out == report.version).all()
            seen.append(report.version)
    return seen


@pytest.mark.parametrize("copy", [False, True])
def test_all_ranks_take_the_same_version(ranks, registry, volume, copy):
    weights, finished = torch.zeros(1000), threading.Event()
    share = volume.share("model", {"w": weights}, copy=copy)

    def train():
        for version in itertools.takewhile(lambda _: not finished.is_set(), itertools.count(1)):
            with share.update(version):
                weights.fill_(version)

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        first, *others = ranks.run(pull_together, registry.address, 20)
    finally:
        finished.set()
        trainer.join()
    assert len(set(first)) == 20
    assert others == [first] * 3


def pull_with_one_bad_rank(address, fault):
    out = torch.zeros(3)
    parts = {"w": out}
    with sw.Client(address) as client:
        subscription = client.subscribe("model", lambda: parts)
        if dist.get_rank() == 2:
            parts.update({"misspelt": torch.zeros(3)} if fault == "key" else {"w": None})
        with pytest.raises(sw.Error) as caught:
            subscription.pull(group=dist.group.WORLD)
    return type(caught.value), "rank 2 of the group" in str(caught.value), bool(out.any())


@pytest.mark.parametrize(("fault", "kind"), [("key", sw.KeyNotFound), ("type", sw.InvalidArgument)])
def test_all_ranks_fail_together(ranks, registry, volume, fault, kind):
    with volume.share("model", {"w": torch.ones(3)}) as share:
        share.publish(1)
        results = ranks.run(pull_with_one_bad_rank, registry.address, fault)
    assert results[2] == (kind, False, False)
    assert [result[1:] for result in results] == [(rank != 2, False) for rank in range(4)]


def pull_with_a_bad_argument(address, bad):
    with sw.Client(address) as client:
        subscription = client.subscribe("model", {"w": torch.zeros(3)})
        with pytest.raises(sw.InvalidArgument):
            subscription.pull(group=dist.group.WORLD, **(bad if dist.get_rank() == 2 else {}))
        return subscription.pull(group=dist.group.WORLD).version


@pytest.mark.parametrize(
    "bad", [{"min_version": -1}, {"timeout": "1"}, {"timeout": -1}, {"stream": "main"}], ids=str
)
def test_a_bad_argument_on_one_rank_fails_all(ranks, registry, volume, bad):
    with volume.share("model", {"w": torch.ones(3)}) as share:
        share.publish(1)
        assert ranks.run(pull_with_a_bad_argument, registry.address, bad) == [1] * 4


def pull_with_a_late_rank(address, how, late_fails):
    group = dist.new_group()
    with sw.Client(address) as client:
        subscription = client.subscribe("model", {"w": torch.zeros(3)})
        if dist.get_rank() == 3:
            dist.barrier()
            with pytest.raises(sw.Error, match="a version" if late_fails else "rank 0 of the"):
                subscription.pull(group=group, min_version=-1 if late_fails else 0)
        elif how == "timeout":
            with pytest.raises(sw.Timeout, match="other ranks"):
                subscription.pull(group=group, timeout=0.2)
        else:
            pulling = subscription.pull_async(group=group)
            assert not pulling.done(timeout=0.2)
            pulling.cancel()
        if dist.get_rank() != 3:
            dist.barrier()
        return subscription.pull(group=group).version


@pytest.mark.parametrize("late_fails", [False, True])
@pytest.mark.parametrize("how", ["timeout", "cancel"])
def test_the_wait_for_a_late_rank_ends_and_the_group_pulls_on(
    ranks, registry, volume, how, late_fails
):
    with volume.share("model", {"w": torch.ones(3)}) as share:
        share.publish(1)
        assert ranks.run(pull_with_a_late_rank, registry.address, how, late_fails) == [1] * 4


def poll_together(address):
    with sw.Client(address) as client:
        subscription = client.subscribe("model", {"w": torch.zeros(3)})
        options = {"group": dist.group.WORLD, "newer": True}
        version = subscription.pull(timeout=0, **options).version
        for timeout in (0, 0.3):
            with pytest.raises(sw.Timeout):
                subscription.pull(timeout=timeout, **options)
    dist.barrier()
    return version


def test_a_group_that_times_out_together_stays_usable(ranks, registry, volume):
    with volume.share("model", {"w": torch.ones(3)}) as share:
        share.publish(1)
        assert ranks.run(poll_together, registry.address) == [1] * 4


def interrupt_a_lonely_rank(address, folder):
    """It is in a group of two, whose other rank never pulls."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=0)
    subscription = sw.Client(address).subscribe("model", {"w": torch.zeros(3)})
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        return subscription.pull(group=dist.group.WORLD)
    except KeyboardInterrupt:
        return "interrupted"


def join_and_idle(folder):
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=1)


def test_ctrl_c_interrupts_the_wait_for_other_ranks(registry, new_process, tmp_path):
    new_process().start(join_and_idle, tmp_path)
    assert new_process().call(interrupt_a_lonely_rank, registry.address, tmp_path) == "interrupted"


def pass_a_barrier():
    dist.barrier()


def pull_beside_a_dead_rank(address, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=0)
    dist.barrier()
    with pytest.raises(sw.Error) as caught:
        sw.Client(address).subscribe("model", {"w": torch.zeros(3)}).pull(group=dist.group.WORLD)
    return caught.value


def test_a_dead_rank_fails_the_pull(registry, new_process, tmp_path):
    survivor, doomed = new_process(), new_process()
    survivor.start(pull_beside_a_dead_rank, registry.address, tmp_path)
    doomed.call(join_and_idle, tmp_path)
    doomed.call(pass_a_barrier)
    doomed.close()
    assert isinstance(survivor.result(), sw.PeerLost)


@pytest.mark.parametrize(
    ("backends", "device"),
    [("cpu:gloo,cuda:gloo", "cpu"), ("cuda:nccl,cpu:gloo", "cpu"), ("cuda:nccl", "cuda:3")],
)
def test_the_collective_runs_where_its_backend_can(monkeypatch, backends, device):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: backends)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert collective_device(dist.ProcessGroup(0, 1)) == torch.device(device)


def test_a_group_is_needed(client):
    with pytest.raises(sw.InvalidArgument, match="ProcessGroup"):
        client.subscribe("model", {"w": torch.zeros(3)}).pull(group=[0, 1])
    with pytest.raises(sw.InvalidArgument, match="init_process_group"):
        sw.bootstrap()


def start_two_jobs():
    with sw.bootstrap(token=f"secret of {dist.get_rank()}") as job, sw.bootstrap() as other:
        assert sw.Client(job.address, token=job.token).keys() == []
        assert "secret" not in repr(job)
        assert job.run != other.run
        dist.barrier()
    return (job.address, job.token, job.run, job.world_size), job.rank, job.registry is not None


def test_rank_0_tells_the_others_of_its_registry(ranks):
    results = ranks.run(start_two_jobs)
    address, token, _, world_size = agreed = results[0][0]
    assert results == [(agreed, rank, rank == 0) for rank in range(4)]
    assert (address.split(":")[0], token, world_size) == ("127.0.0.1", "secret of 0", 4)


def start_on_a_taken_port(address):
    with pytest.raises(sw.Error) as caught:
        sw.bootstrap(listen=address)
    return "rank 0 cannot start the registry" in str(caught.value)


def test_every_rank_hears_that_the_registry_cannot_start(ranks, registry):
    assert ranks.run(start_on_a_taken_port, registry.address) == [True] * 4
