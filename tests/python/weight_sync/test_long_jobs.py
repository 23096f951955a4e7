"""Restarts, second jobs, and processes that stop."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import shardwire as sw
from processes import eventually


def start(volume, value, version=1, **options):
    share = volume.share("policy", {"w": torch.full((4,), float(value))}, **options)
    share.publish(version)
    return share


@pytest.mark.parametrize("runs", [(None, None), ("live", "debug"), ("same", "same")], ids=str)
def test_a_second_job_is_told_who_holds_the_name(new_volume, client, runs):
    live = [start(new_volume(), 1, rank=rank, world_size=2, run=runs[0]) for rank in range(2)]
    with pytest.raises(sw.InvalidArgument, match=rf"process {os.getpid()} on .*replace=True"):
        start(new_volume(), 2, run=runs[1])
    for share in live:
        share.publish(2)
    assert client.get("policy/w").tolist() == [1] * 4


def test_a_job_that_shared_early_is_refused_when_it_publishes(new_volume, client):
    early = new_volume().share("policy", {"w": torch.zeros(4)}, run="early")
    _live = start(new_volume(), 1, run="live")
    with pytest.raises(sw.InvalidArgument, match="the run 'live' holds that name"):
        early.publish(1)
    assert client.get("policy/w").tolist() == [1] * 4


def test_a_replaced_run_cannot_go_on_publishing(new_volume, client):
    old, _new = start(new_volume(), 1), start(new_volume(), 2, replace=True)
    with pytest.raises(sw.InvalidArgument, match="taken the name over"):
        old.publish(2)
    with pytest.raises(sw.InvalidArgument, match="taken the name over"), old.update(3):
        pytest.fail("the body ran")
    assert client.get("policy/w").tolist() == [2] * 4


_kept = []


def start_and_keep(address):
    _kept.append(start(sw.Volume(address), 1))


def test_a_frozen_job_does_not_hold_the_name(registry, volume, client, new_process):
    frozen = new_process()
    frozen.call(start_and_keep, registry.address)
    os.kill(frozen.pid, signal.SIGSTOP)
    start(volume, 2)
    assert client.get("policy/w").tolist() == [2] * 4


def half(value, rank):
    return sw.layouts.sharded("w", torch.full((2,), float(value)), dim=0, rank=rank, world_size=2)


def test_two_jobs_that_start_together_do_not_mix(new_volume, client):
    first = new_volume().share("policy", half(1, 0), rank=0, world_size=2)
    with pytest.raises(sw.InvalidArgument, match="another job is starting"):
        new_volume().share("policy", half(2, 0), rank=0, world_size=2)
    for share in (first, new_volume().share("policy", half(1, 1), rank=1, world_size=2)):
        share.publish(1)
    assert client.get("policy/w").tolist() == [1] * 4


def publish_one_rank(address, rank):
    if dist.get_rank() == 0:
        _kept.append(sw.Volume(address).share("policy", half(1, rank), rank=rank, world_size=2))
        _kept[-1].publish(1)


def test_ranks_of_a_torch_job_form_a_run_only_with_each_other(ranks, registry, volume, client):
    ranks.run(publish_one_rank, registry.address, 0)
    volume.share("policy", half(2, 1), rank=1, world_size=2).publish(1)
    assert not client.exists("policy/w")
    ranks.run(publish_one_rank, registry.address, 1)
    assert client.get("policy/w").tolist() == [1] * 4
    ranks.run(forget_shares)


def forget_shares():
    _kept.clear()


@pytest.mark.parametrize("reshare", [False, True])
@pytest.mark.parametrize("run", [None, "job"])
def test_newer_follows_a_job_that_restarts(new_volume, client, run, reshare):
    out = torch.zeros(4)
    policy = client.subscribe("policy", {"w": out}, reshare=reshare)
    starts = set()
    for value, version in enumerate((100, 90, 90)):
        with start(new_volume(), value, version, run=run) as share:
            report = policy.pull(newer=True, timeout=60)
            assert (report.version, out[0]) == (version, value)
            assert report.run == client.survey().models[0].runs[0].id
            starts.add((report.run, report.run_revision))
            with pytest.raises(sw.Timeout):
                policy.pull(newer=True, timeout=0.1)
            if value == 0:
                share.publish(101)
                assert policy.pull(newer=True).version == 101
        with pytest.raises(sw.Timeout):
            policy.pull(newer=True, timeout=0.1)
    assert len(starts) == 3


def test_a_pull_can_be_asked_not_to_wait(volume, client):
    out = torch.zeros(4)
    policy = client.subscribe("policy", {"w": out})
    assert policy.available() is None
    with pytest.raises(sw.Timeout, match="none shares this name"):
        policy.pull(timeout=0)
    start(volume, 7, version=3)
    assert policy.available() == 3
    assert (policy.pull(newer=True, timeout=0).version, out[0]) == (3, 7)
    with pytest.raises(sw.Timeout, match="version 4"):
        policy.pull(newer=True, timeout=0)


def test_a_timeout_tells_a_mistyped_name_from_trainers_that_ended(volume, client):
    share = start(volume, 1)
    with pytest.raises(sw.Timeout, match="none shares this name; the nearest is 'policy'"):
        client.subscribe("polcy", {"w": torch.zeros(4)}).pull(timeout=0.1)
    share.close()
    with pytest.raises(sw.Timeout, match="its trainers have all ended"):
        client.subscribe("policy", {"w": torch.zeros(4)}).pull(timeout=0.1)


def test_wait_pulled_counts_open_subscriptions_once(volume, client):
    share = start(volume, 1)
    for _ in range(2):
        with client.subscribe("policy", {"w": torch.zeros(4)}) as restarted:
            restarted.pull()
    with pytest.raises(sw.Timeout, match="0 of 1"):
        share.wait_pulled(1, timeout=0.1)
    parts = {"w": torch.zeros(4)}
    policy = client.subscribe("policy", lambda: parts)
    policy.pull()
    policy.pull()
    share.wait_pulled(1)
    with pytest.raises(sw.Timeout, match="1 of 2"):
        share.wait_pulled(2, timeout=0.1)

    share.publish(2)
    share.wait_pulled(1, version=1)
    with pytest.raises(sw.Timeout, match="version 2"):
        share.wait_pulled(1, timeout=0.1)
    parts["w"] = torch.zeros(5)
    with pytest.raises(sw.InvalidArgument):
        policy.pull()
    with pytest.raises(sw.Timeout, match="0 of 1"):
        share.wait_pulled(1, version=1, timeout=0.1)


def test_a_worker_that_closes_right_after_its_pull_ends_a_wait_in_progress(volume, client):
    share = start(volume, 1)
    with ThreadPoolExecutor() as threads:
        requests = volume.counters()["registry_requests"]
        one, two = (threads.submit(share.wait_pulled, count, timeout=3) for count in (1, 2))
        eventually(lambda: volume.counters()["registry_requests"] >= requests + 4)
        for _ in range(3):
            with client.subscribe("policy", {"w": torch.zeros(4)}) as restarted:
                restarted.pull()
        assert (one.exception(), type(two.exception())) == (None, sw.Timeout)


def test_updates_do_not_wait_for_a_registry_that_is_stopped():
    command = [
        sys.executable,
        "-c",
        "import shardwire; print(shardwire.Registry().address); input()",
    ]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([command[0], "-u", *command[1:]], text=True, **pipes) as process:
        address = process.stdout.readline().strip()
        with sw.Volume(address) as volume, sw.Client(address) as client:
            share = start(volume, 1)
            os.kill(process.pid, signal.SIGSTOP)
            try:
                # They would take 1,000 s, and the test would be taken to hang.
                for version in range(2, 102):
                    with share.update(version):
                        pass
            finally:
                os.kill(process.pid, signal.SIGCONT)
            assert client.wait("policy/w", min_version=101).version == 101
        process.kill()


def wait_for_version(address, version):
    policy = sw.Client(address, failover_after=0.5).subscribe("policy", {"w": torch.zeros(4)})
    return policy.pull(min_version=version).version


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("waits_for", ["both ranks", "the other rank"])
def test_a_stopped_worker_that_was_only_waiting_is_not_waited_for(
    registry, new_volume, new_process, copy, waits_for
):
    volumes, worker = [new_volume(), new_volume()], new_process()
    shares = [
        volume.share("policy", half(1, rank), rank=rank, world_size=2, copy=copy, patience=3600)
        for rank, volume in enumerate(volumes)
    ]
    for share in shares:
        share.publish(1)
    if waits_for == "the other rank":
        shares[0].publish(2)
    worker.start(wait_for_version, registry.address, 2)
    eventually(lambda: all(volume.counters()["leases"] for volume in volumes))
    time.sleep(0.5)
    os.kill(worker.pid, signal.SIGSTOP)
    for version in range(2, 6):
        for share in shares:
            if share.version < version:
                share.publish(version)
    os.kill(worker.pid, signal.SIGCONT)
    # With snapshots no publish needs the memory of version 2, so the worker may still hold it.
    assert worker.result() in ((2, 4, 5) if copy else (4, 5))
