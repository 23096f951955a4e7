"""A process that is out of descriptors or threads is told so, and works once it has them again."""

import contextlib
import functools
import itertools
import os
import resource

import pytest
import torch

import shardwire as sw
from processes import PATIENCE, run_script

WITH_EVER_MORE_DESCRIPTORS = """
import itertools, logging, os, resource, sys
import shardwire as sw

sys.modules["torch"] = sys.modules["numpy"] = None
logging.disable()
address, transports = os.environ["ADDRESS"], [os.environ["TRANSPORT"]]
hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
for limit in itertools.count(3):
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
    try:
        with sw.Registry(), sw.Volume(address, transports=transports):
            with sw.Client(address, transports=transports) as client:
                print(set(memoryview(client.get("w")).tolist()))
                break
    except (sw.LimitExceeded, sw.PeerLost) as error:
        print(error)
"""


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_a_lack_of_descriptors_is_named_at_every_step(registry, volume, tmp_path, transport):
    volume.put("w", torch.full((1 << 20,), 7, dtype=torch.uint8))
    token_file = tmp_path / "shardwire" / "token"
    token_file.parent.mkdir()
    token_file.touch(0o600)
    token_file.write_text(os.environ["SHARDWIRE_TOKEN"])
    *errors, values = run_script(
        WITH_EVER_MORE_DESCRIPTORS,
        ADDRESS=registry.address,
        TRANSPORT=transport,
        SHARDWIRE_TOKEN="",
        XDG_CONFIG_HOME=str(tmp_path),
    ).splitlines()
    assert values == "{7}"
    assert any(error.startswith("cannot read the token file") for error in errors)
    for error in errors:
        assert error.rstrip(")").endswith("too many open files; raise `ulimit -n`")
        assert "another host" not in error


def test_a_lack_of_threads_is_named():
    output = run_script("""
        import ctypes
        import shardwire as sw

        def set_default_stack(size):
            libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
            libc.pthread_attr_init(attributes)
            libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(size))
            assert libc.pthread_setattr_default_np(attributes) == 0

        set_default_stack(1 << 60)  # Unlike `ulimit -u`, this stops root too.
        try:
            sw.Registry()
        except sw.LimitExceeded as error:
            print(error)
        set_default_stack(8 << 20)
        print(sw.Client(sw.Registry().address).keys())
    """)
    error, keys = output.splitlines()
    assert error.startswith("cannot start a thread")
    assert keys == "[]"


_held = []


def leave_descriptors(free):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with contextlib.suppress(OSError):
        while True:
            _held.append(os.dup(0))
    for _ in range(free):
        os.close(_held.pop())


def free_descriptors():
    while _held:
        os.close(_held.pop())


_serving = []


def serve_weights(address):
    volume = sw.Volume(address)
    volume.put("w", b"weights")
    volume.share("m", {"v": torch.full((1 << 20,), 7.0)}).publish(1)
    _serving.append(volume)
    return volume.address


def serve_replica(address, rank):
    _serving.append(sw.Volume(address))
    _serving[-1].share("m", {"v": torch.full((3,), 7.0)}, rank=rank, world_size=2).publish(1)


def serve_registry():
    return sw.Registry().address


def serve_region():
    _serving.append(sw.Endpoint())
    return _serving[-1].register_memory(bytearray(b"weights"), writable=True).descriptor()


OUT_OF_DESCRIPTORS = "too many open files; raise `ulimit -n`"


@pytest.mark.parametrize("free", range(6))
@pytest.mark.parametrize("transports", [None, ["local"], ["tcp"]], ids=str)
def test_a_volume_that_is_out_of_descriptors_says_so(registry, new_process, transports, free):
    owner = new_process()
    address = owner.call(serve_weights, registry.address)
    owner.call(leave_descriptors, free)
    out = torch.zeros(1 << 20)
    with sw.Client(registry.address, transports=transports) as client:
        subscription = client.subscribe("m", {"v": out})
        errors = []
        for read in (functools.partial(client.get, "w"), subscription.pull):
            try:
                read(timeout=PATIENCE)
            except (sw.PeerLost, sw.LimitExceeded) as error:
                errors.append(str(error))
        assert len(errors) == 2 or free > 0
        assert all(address in error and OUT_OF_DESCRIPTORS in error for error in errors), errors

        owner.call(free_descriptors)
        assert client.get("w") == b"weights"
        subscription.pull()
        assert out.eq(7).all()


def test_a_replica_stands_in_for_it(registry, new_process):
    owners = [new_process(), new_process()]
    for rank, owner in enumerate(owners):
        owner.call(serve_replica, registry.address, rank)
    for owner in owners:
        owner.call(leave_descriptors, 0)
        out = torch.zeros(3)
        with sw.Client(registry.address, failover_after=3600) as client:
            client.subscribe("m", {"v": out}).pull()
        assert out.tolist() == [7, 7, 7]
        owner.call(free_descriptors)


def test_a_registry_that_is_out_of_descriptors_says_so(new_process):
    server = new_process()
    address = server.call(serve_registry)
    with sw.Volume(address) as volume:
        server.call(leave_descriptors, 0)
        for _ in range(20):
            with pytest.raises(sw.LimitExceeded, match=f"{address}.*{OUT_OF_DESCRIPTORS}"):
                sw.Client(address)
        volume.put("w", b"weights")
        server.call(free_descriptors)
        assert sw.Client(address).get("w") == b"weights"


def serve_registry_with_the_last_descriptor(address):
    for free in itertools.count():
        leave_descriptors(free)
        with contextlib.suppress(sw.LimitExceeded):
            sw.Registry(listen=address)
            return


def test_so_does_one_that_has_restarted(registry, volume, client, new_process):
    volume.put("w", b"weights")
    server, address = new_process(), registry.address
    registry.close()
    server.call(serve_registry_with_the_last_descriptor, address)
    with pytest.raises(sw.LimitExceeded, match=OUT_OF_DESCRIPTORS):
        client.get("w", timeout=PATIENCE)
    server.call(free_descriptors)
    client.wait("w", timeout=PATIENCE)
    assert client.get("w") == b"weights"


def test_an_endpoint_that_is_out_of_descriptors_says_so(new_process):
    owner = new_process()
    descriptor = owner.call(serve_region)
    owner.call(leave_descriptors, 0)
    out = bytearray(7)
    with sw.Endpoint() as reader:
        local, remote = reader.register_memory(out, writable=True), reader.import_region(descriptor)
        with pytest.raises(sw.PeerLost, match=OUT_OF_DESCRIPTORS):
            reader.prepare_read(local, remote, [(0, 0, 7)]).run()
        with pytest.raises(sw.PeerLost, match=OUT_OF_DESCRIPTORS):
            reader.notify(remote.address, b"hello")
        owner.call(free_descriptors)
        reader.prepare_read(local, remote, [(0, 0, 7)]).run()
    assert out == b"weights"
