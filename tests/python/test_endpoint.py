"""The Endpoint, against an owner in another process."""

import asyncio
import gc
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import shardwire as sw
from processes import PATIENCE, eventually

_owner = {}


def own_a_matrix(transport):
    _owner["endpoint"] = sw.Endpoint(transports=transport)
    _owner["matrix"] = torch.arange(64 * 64, dtype=torch.int32).reshape(64, 64)
    _owner["region"] = _owner["endpoint"].register_memory(_owner["matrix"], writable=True)
    return _owner["region"].descriptor()


def await_notification():
    assert select.select([_owner["endpoint"]], [], [], PATIENCE)[0]
    return _owner["endpoint"].notifications(), _owner["matrix"].numpy()


def close_the_region():
    _owner["region"].close()


def freeze(process):
    os.kill(process.pid, signal.SIGSTOP)
    threads = Path(f"/proc/{process.pid}/task")
    eventually(lambda: all("T (stopped)" in path.read_text() for path in threads.glob("*/status")))


@pytest.fixture
def endpoint():
    with sw.Endpoint() as endpoint:
        yield endpoint


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_columns_are_read_and_written_back_elsewhere(endpoint, new_process, transport):
    owner = new_process()
    remote = endpoint.import_region(owner.call(own_a_matrix, transport))
    matrix = np.arange(64 * 64, dtype=np.int32).reshape(64, 64)
    columns = np.zeros((64, 4), np.int32)
    region = endpoint.register_memory(columns)
    read = endpoint.prepare_read(region, remote, [sw.StridedCopy(32, 0, 16, [(64, 256, 16)])])
    write = endpoint.prepare_write(region, remote, [(16 * i, 256 * i, 16) for i in range(64)])
    for step in range(3):
        assert read.post().wait(timeout=PATIENCE).transport == transport
        assert (columns == matrix[:, 8:12]).all()
        columns += step
        posted = write.post(notify=b"done")
        [notification], written = owner.call(await_notification)
        assert (notification, notification.sender) == (b"done", endpoint.address)
        assert (written == np.hstack([columns, matrix[:, 4:]])).all()
        assert select.select([posted], [], [], PATIENCE)[0]
        assert posted.wait().useful_bytes == columns.nbytes

    owner.call(close_the_region)
    for batch in (read, write):
        with pytest.raises(sw.VersionRevoked):
            batch.run()
    owner.close()
    for batch in (read, write):
        with pytest.raises((sw.PeerLost, sw.VersionRevoked)):
            batch.run()


def test_a_frozen_owner_holds_up_nobody_for_ever(endpoint, new_process):
    owner = new_process()
    remote = endpoint.import_region(owner.call(own_a_matrix, "tcp"))
    buffer = bytearray(remote.size)
    region = endpoint.register_memory(buffer)
    read, write = endpoint.prepare_read(region, remote), endpoint.prepare_write(region, remote)
    freeze(owner)
    with pytest.raises(sw.Timeout):
        read.post().wait(timeout=0.1)
    with pytest.raises(sw.PeerLost, match="does not confirm") as caught:
        write.run(timeout=0.5)
    assert caught.value.partial
    os.kill(owner.pid, signal.SIGCONT)
    write.run(notify=b"")
    assert not any(buffer)


def test_buffers_and_tensors_share_one_batch(endpoint):
    sources = [b"abcd", memoryview(b"efgh"), np.frombuffer(b"ijkl", np.int16), b""]
    outs = [bytearray(4), torch.zeros(2, dtype=torch.bfloat16), np.zeros((2, 2), np.uint8).T]
    remotes = [endpoint.import_region(endpoint.register_memory(s).descriptor()) for s in sources]
    locals_ = [endpoint.register_memory(out) for out in [*outs, bytearray()]]
    batch = endpoint.prepare_read(zip(locals_, remotes, [None] * 4, strict=True))

    async def pull():
        return await batch.post()

    assert asyncio.run(pull()).useful_bytes == 12
    assert (
        outs[0] + bytes(outs[1].view(torch.uint8).numpy()) + outs[2].T.tobytes() == b"abcdefghijkl"
    )
    endpoint.notify(remotes[0].address, b"hello")
    assert (endpoint.notifications(), endpoint.notifications(0.01)) == ([b"hello"], [])


def test_a_region_holds_its_memory_until_it_is_closed(endpoint):
    array = np.zeros(8)
    watched = weakref.ref(array)
    with endpoint.register_memory(array) as region:
        del array
        gc.collect()
        assert (region.size, region.device, watched() is None) == (64, "cpu", False)
    eventually(lambda: watched() is None)


def test_bad_arguments_are_named(endpoint):
    region = endpoint.register_memory(bytearray(8))
    remote = endpoint.import_region(region.descriptor())
    constant = endpoint.register_memory(b"four")
    for words, call in [
        ("contiguous", lambda: endpoint.register_memory(torch.zeros(4, 4)[:, :2])),
        ("contiguous", lambda: endpoint.register_memory(np.zeros(4)[::-1])),
        ("contiguous", lambda: endpoint.register_memory("text")),
        ("read-only", lambda: endpoint.register_memory(b"bytes", writable=True)),
        ("read-only", lambda: endpoint.prepare_write(region, remote)),
        ("read-only", lambda: endpoint.prepare_read(constant, remote, [(0, 0, 4)])),
        ("damaged", lambda: endpoint.import_region(region.descriptor()[:-1])),
        ("must be bytes", lambda: endpoint.import_region("text")),
        ("outside", lambda: endpoint.prepare_read(region, remote, [(4, 0, 5)])),
        ("three numbers", lambda: endpoint.prepare_read(region, remote, [(0, 4)])),
        ("copies must be given", lambda: endpoint.prepare_read(constant, remote)),
        ("a RemoteRegion", lambda: endpoint.prepare_read(remote, region)),
        ("at least one", lambda: endpoint.prepare_read([])),
    ]:
        with pytest.raises(sw.InvalidArgument, match=words):
            call()


def test_another_hosts_loopback_is_named_as_the_cause(endpoint):
    isolated = ["unshare", "--net", "--map-root-user"]
    if shutil.which("ip") is None or subprocess.run([*isolated, "true"]).returncode != 0:
        pytest.skip("the other host is a network namespace, which cannot be made here")
    region = endpoint.register_memory(bytearray(8))
    script = f"""
import shardwire as sw
other = sw.Endpoint()
other.prepare_read(other.register_memory(bytearray(8)), other.import_region({region.descriptor()}))
"""
    shell = ["sh", "-c", 'ip link set lo up && exec "$@"', "-", sys.executable, "-c", script]
    done = subprocess.run([*isolated, *shell], capture_output=True, text=True, timeout=PATIENCE)
    assert "another host's loopback; give it a `listen` address" in done.stderr


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_a_queue_takes_blocks_in_any_kind_of_list(new_process, transport):
    owner = new_process()
    matrix = np.arange(64 * 64, dtype=np.int32).reshape(64, 64)
    rows = np.zeros((3, 64), np.int32)
    with sw.Endpoint(spin=1e-4) as endpoint:
        remote = endpoint.import_region(owner.call(own_a_matrix, transport))
        queue = endpoint.prepare_queue(endpoint.register_memory(rows), remote)
        assert queue.transport == transport
        here = np.arange(3) * 256
        kinds = [np.array, list, torch.tensor, np.uint64, np.int32, lambda a: np.repeat(a, 2)[::2]]
        for post, kind in enumerate(kinds, start=1):
            wanted = np.array([5, 63, 0]) ^ post
            assert queue.read(here, kind(wanted * 256), np.int64(256)) == post
            assert queue.poll(PATIENCE) == [sw.Completion(post, None)]
            assert (rows == matrix[wanted]).all()

        queue.write(0, 256, 512, notify=bytearray(b"two rows"))
        while select.select([queue], [], [], PATIENCE)[0] and not queue.poll():
            pass
        notifications, written = owner.call(await_notification)
        assert notifications == [b"two rows"]
        assert (written[1:3] == rows[:2]).all()

        for bad in (1.5, [0.5], "0", b"\0" * 8, None, True, 2**64, np.zeros((1, 1), np.int64)):
            with pytest.raises(sw.InvalidArgument, match="remote_offsets"):
                queue.read(0, bad, 1)
        owner.call(close_the_region)
        queue.read(0, 0, 1)
        assert isinstance(queue.poll(PATIENCE)[0].error, sw.VersionRevoked)


def test_a_poll_takes_every_completion_of_a_deep_queue(endpoint):
    with sw.Endpoint() as owner:
        remote = endpoint.import_region(owner.register_memory(bytes(8)).descriptor())
        queue = endpoint.prepare_queue(endpoint.register_memory(bytearray(8)), remote, depth=200)
        posts = [queue.read(0, 0, 0) for _ in range(150)]
        queue.cancel()
        assert [completion.post for completion in queue.poll()] == posts


@pytest.mark.parametrize("pinned", [False, True])
def test_a_queue_asks_for_torchs_streams_if_its_memory_is_pinned(endpoint, monkeypatch, pinned):
    asked = []
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: pinned)
    monkeypatch.setattr("shardwire._queue.native_streams", asked.append)
    with sw.Endpoint() as owner:
        remote = endpoint.import_region(owner.register_memory(bytes(8)).descriptor())
        queue = endpoint.prepare_queue(endpoint.register_memory(torch.ones(2)), remote)
        queue.read(0, 0, 8)
        queue.wait()
    assert len(asked) == pinned


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_a_queue_times_out_on_a_frozen_owner_and_loses_a_dead_one(endpoint, new_process, transport):
    owner = new_process()
    remote = endpoint.import_region(owner.call(own_a_matrix, transport))
    memory = np.zeros(64, np.int32)
    region = endpoint.register_memory(memory)
    hasty = endpoint.prepare_queue(region, remote, timeout=1)
    patient = endpoint.prepare_queue(region, remote)
    freeze(owner)
    hasty.read(0, 0, 256)
    while select.select([hasty], [], [], PATIENCE)[0] and not (ended := hasty.poll()):
        pass
    assert isinstance(ended[0].error, sw.Timeout)
    assert not ended[0].error.partial

    os.kill(owner.pid, signal.SIGCONT)
    patient.write(0, 0, 4)
    patient.wait()
    assert not memory.any()
    freeze(owner)
    patient.write(0, 0, 4)
    os.kill(owner.pid, signal.SIGKILL)
    with pytest.raises(sw.PeerLost) as lost:
        patient.wait()
    assert lost.value.partial


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_the_latency_bench_times_each_case_beside_its_floor(transport):
    bench = [sys.executable, "-m", "shardwire", "bench", "--latency", "--transport", transport]
    flags = ["--sizes", "5K", "--iterations", "3", "--json"]
    lines = list(map(json.loads, subprocess.check_output([*bench, *flags]).splitlines()))
    assert [line["spin"] for line in lines] == [False] * 3 + [True] * 3
    for line in lines:
        assert (line["transport"], line["useful_bytes"], line["iterations"]) == (transport, 5120, 3)
        assert 0 < line["p50_seconds"] <= line["p99_seconds"]
        assert 0 < line["floor_p50_seconds"] <= line["floor_p99_seconds"]
    refused = subprocess.run(
        [*bench, "--readers", "2"], capture_output=True, text=True, check=False
    )
    assert "--latency excludes --readers" in refused.stderr
