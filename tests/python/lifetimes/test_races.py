"""Trainers and readers racing in separate processes."""

import itertools
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import shardwire as sw
from processes import eventually, results_of

ROWS, COLUMNS = 64, 256
_kept = []
"""What a process must go on serving after its function has returned."""


def share_half(address, rank, **options):
    half = np.zeros((ROWS // 2, COLUMNS), np.int64)
    parts = sw.layouts.sharded("w", half, dim=0, rank=rank, world_size=2)
    share = sw.Volume(address).share("model", parts, rank=rank, world_size=2, **options)
    _kept.append(share)
    return share, half


def write_versions(address, rank, copy, last):
    share, half = share_half(address, rank, copy=copy)
    for version in range(1, last + 1):
        with share.update(version):
            half[...] = version
        if version % 20 == 0:
            share.wait_pulled(readers=2)  # So that no scheduler can keep readers out of the race.


def read_versions(address, transport, rank, last):
    """Returns how many versions it pulled, and those that were mixed."""
    out = np.zeros((ROWS, COLUMNS // 2), np.int64)
    parts = sw.layouts.sharded("w", out, dim=1, rank=rank, world_size=2)
    subscription = sw.Client(address, transports=transport).subscribe("model", parts)
    _kept.append(subscription)  # The writers count it only while it is open.
    version, pulls, mixed = 0, 0, []
    while version < last:
        version = subscription.pull(min_version=version + 1).version
        pulls += 1
        if (out != version).any():
            mixed.append(version)
    return pulls, mixed


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_a_thousand_versions_never_mix(registry, new_process, transport, copy):
    writers, readers = [new_process(), new_process()], [new_process(), new_process()]
    for rank in range(2):
        writers[rank].start(write_versions, registry.address, rank, copy, 1000)
        readers[rank].start(read_versions, registry.address, transport, rank, 1000)
    for pulls, mixed in results_of(writers + readers)[2:]:
        assert pulls >= 50
        assert mixed == []


def update_for_ever(address, rank):
    share, half = share_half(address, rank)
    for version in itertools.count(1 + 100 * rank):
        with share.update(version):
            half[...] = version


def test_trainers_that_never_pause_do_not_starve_a_reader(registry, client, new_process):
    for rank in range(2):
        new_process().start(update_for_ever, registry.address, rank)
    out = np.zeros((ROWS, COLUMNS), np.int64)
    subscription = client.subscribe("model", {"w": out})
    for _ in range(20):
        wanted = (subscription.version or 0) + 1
        assert subscription.pull(min_version=wanted).version >= wanted
        assert (out == subscription.version).all()


def pull_until_changed(address, transport, size):
    """Returns how the first pull that does not give version 1 ends."""
    out = np.zeros(size, np.uint8)
    subscription = sw.Client(address, transports=transport).subscribe("model", {"w": out})
    while True:
        try:
            version = subscription.pull().version
        except sw.VersionRevoked as error:
            return "revoked", error.partial, subscription.version
        assert (out[::4096] == version).all()
        if version != 1:
            return "finished", False, version


def is_stopped(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return all((task / "stat").read_text().rpartition(") ")[2][0] == "T" for task in tasks)


def freeze_holding_a_lease(reader, volume):
    while True:
        eventually(lambda: volume.counters()["leases"] > 0)
        os.kill(reader.pid, signal.SIGSTOP)
        eventually(lambda: is_stopped(reader.pid))
        time.sleep(0.05)  # A release may be on its way.
        if volume.counters()["leases"] > 0:
            return
        os.kill(reader.pid, signal.SIGCONT)


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_a_frozen_reader_is_revoked_and_the_trainer_goes_on(
    registry, volume, new_process, transport
):
    reader = new_process()
    # A reader may freeze with a lease before its first byte or after its last, and be unharmed.
    for _ in range(20):
        weights = np.ones(32 << 20, np.uint8)
        with volume.share("model", {"w": weights}, patience=0.1) as share:
            share.publish(1)
            reader.start(pull_until_changed, registry.address, transport, weights.size)
            share.wait_pulled(readers=1)
            freeze_holding_a_lease(reader, volume)
            with share.update(2):
                weights[:] = 2
            os.kill(reader.pid, signal.SIGCONT)
            outcome = reader.result()
        if outcome[:2] == ("revoked", True):
            break
    assert outcome == ("revoked", True, None)


def pull_once(address):
    out = np.zeros((ROWS, COLUMNS), np.int64)
    report = sw.Client(address).subscribe("model", {"w": out}).pull(min_version=1)
    return report.version, np.unique(out).tolist()


def test_a_slow_reader_still_gets_the_old_version(registry, new_volume, new_process):
    volumes, halves = [new_volume(), new_volume()], np.zeros((2, ROWS // 2, COLUMNS), np.int64)
    shares = []
    for rank, volume in enumerate(volumes):
        parts = sw.layouts.sharded("w", halves[rank], dim=0, rank=rank, world_size=2)
        shares.append(volume.share("model", parts, rank=rank, world_size=2))
        shares[rank].publish(0)
    with shares[0].update(1):
        halves[0] = 1

    # Both readers lease rank 0's half, and then wait for rank 1's.
    fast, slow = new_process(), new_process()
    for reader in (fast, slow):
        reader.start(pull_once, registry.address)
    eventually(lambda: volumes[0].counters()["leases"] == 2)
    os.kill(slow.pid, signal.SIGSTOP)
    with shares[1].update(1):
        halves[1] = 1
    assert fast.result() == (1, [1])

    threading.Timer(0.2, os.kill, (slow.pid, signal.SIGCONT)).start()
    shares[0].retract()
    halves[0] = 2
    assert slow.result() == (1, [1])
