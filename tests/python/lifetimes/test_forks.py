"""A process that is killed is gone, even while a child that it forked lives on."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import pytest
import torch

import shardwire as sw
from etcd import free_port, running_etcd
from processes import eventually

FORKS = {
    "os.fork": "os.fork() or live_on()",
    "C": "ctypes.PyDLL(None).fork() or live_on()",
    "multiprocessing": "multiprocessing.get_context('fork').Process(target=live_on).start()",
}


@contextlib.contextmanager
def parent_of_a_child(code, fork="os.fork", before_fork=lambda: None, **environment):
    """Yields a function that kills the process which ran `code`, and leaves its child."""
    # The child gives its own pid: until it first runs, it still has its parent's sockets.
    script = f"""
import ctypes, multiprocessing, os, sys, time, shardwire as sw
live_on = lambda: (print(os.getpid(), flush=True), time.sleep(3600))
{code}
print(flush=True), sys.stdin.readline()
{FORKS[fork]}
sys.stdin.read()
"""
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, text=True, env=os.environ | environment, **pipes) as parent:
        assert parent.stdout.readline() == "\n"
        before_fork()
        print(file=parent.stdin, flush=True)
        child = int(parent.stdout.readline())
        try:
            yield lambda: (parent.kill(), parent.wait())
        finally:
            os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("fork", FORKS)
def test_its_keys_go_and_its_ports_come_free(registry, client, fork):
    ports = [free_port() for _ in range(3)]
    code = f"""
volume = sw.Volume({registry.address!r}, listen="127.0.0.1:{ports[0]}")
volume.put("w", b"weights")
others = sw.Registry(listen="127.0.0.1:{ports[1]}"), sw.Endpoint(listen="127.0.0.1:{ports[2]}")"""
    # With this limit, only the end of the connection can end the session.
    with parent_of_a_child(code, fork, SHARDWIRE_SILENCE_LIMIT="3600") as kill:
        assert client.get("w") == b"weights"
        kill()
        for port in ports:
            socket.create_server(("127.0.0.1", port)).close()
        eventually(lambda: not client.exists("w"))


def test_on_etcd_too():
    with running_etcd() as address, sw.Client(address) as client:
        listen = f"127.0.0.1:{free_port()}"
        code = f"volume = sw.Volume({address!r}, listen={listen!r}); volume.put('w', b'weights')"
        with parent_of_a_child(code, SHARDWIRE_SILENCE_LIMIT="2") as kill:
            assert client.get("w") == b"weights"
            kill()
            sw.Volume(address, listen=listen).close()
            eventually(lambda: not client.exists("w"))


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_its_readers_lose_it(registry, transport):
    code = f"volume = sw.Volume({registry.address!r}); volume.put('w', b'weights')"
    with (
        sw.Client(registry.address, transports=[transport]) as client,
        parent_of_a_child(code, before_fork=lambda: client.get("w")) as kill,
    ):
        assert client.get("w") == b"weights"
        assert client.counters()["peers"] == 1
        kill()
        eventually(lambda: client.counters()["peers"] == 0)


def test_its_leases_end(registry, volume):
    volume.share("m", {"w": torch.zeros(7, dtype=torch.uint8)}).publish(1)
    code = f"""
import numpy
wanted = sw.Client({registry.address!r}).subscribe("m", {{"w": numpy.zeros(7, "uint8")}})
waiting = wanted.pull_async(min_version=2, timeout=3600)"""

    def leases():
        return volume.counters()["leases"]

    with parent_of_a_child(
        code, before_fork=lambda: eventually(leases), SHARDWIRE_SILENCE_LIMIT="3600"
    ) as kill:
        kill()
        eventually(lambda: leases() == 0 and registry.counters()["sessions"] == 1)
