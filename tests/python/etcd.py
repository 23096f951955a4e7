"""A one-member etcd for tests."""

import contextlib
import socket
import subprocess
import tempfile
import time

import shardwire as sw


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running_etcd(hosts=("127.0.0.1",)):
    """Yields its address on loopback, which `hosts` must cover."""
    port, peers = free_port(), f"http://127.0.0.1:{free_port()}"
    clients = ",".join(f"http://{host}:{port}" for host in hosts)
    address = f"etcd://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as folder:
        command = (
            f"etcd --data-dir {folder} --initial-cluster default={peers} --election-timeout 500"
            f" --listen-client-urls {clients} --advertise-client-urls {clients}"
            f" --listen-peer-urls {peers} --initial-advertise-peer-urls {peers}"
            " --logger zap --log-outputs /dev/null"
        )
        with subprocess.Popen(command.split()) as server:
            try:
                while not _answers(address):
                    assert server.poll() is None, "etcd has ended"
                    time.sleep(0.05)
                yield address
            finally:
                server.kill()


def _answers(address):
    with contextlib.suppress(sw.PeerLost), sw.Client(address):
        return True
    return False
