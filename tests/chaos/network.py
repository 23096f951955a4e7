"""Hosts as network namespaces around one router, which is the namespace of this process."""

import contextlib
import ctypes
import itertools
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ISOLATE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
CLONE_NEWNET = 0x40000000
MEGABITS = 32
"""Into each host. It makes a pull last long enough for a fault to land in it."""

_libc = ctypes.CDLL(None, use_errno=True)


def isolate():
    """Starts the program again as process 1 of new namespaces, so that nothing outlives it."""
    if os.getpid() == 1 and "SHARDWIRE_CHAOS_ISOLATED" in os.environ:
        # Process 1 gets only the signals that it handles.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
        return
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    # Threads must not exist when a process forks or changes its namespace.
    os.environ.update(SHARDWIRE_CHAOS_ISOLATED="1", OPENBLAS_NUM_THREADS="1")
    os.execvp(ISOLATE[0], [*ISOLATE, sys.executable, *sys.argv])


def _check(result):
    if result != 0:
        raise OSError(ctypes.get_errno(), "cannot change the network namespace")


def _batch(program, *commands):
    subprocess.run([program, "-batch", "-"], input="\n".join(commands), text=True, check=True)


@dataclass(frozen=True)
class Host:
    address: str
    namespace: int

    def enter(self):
        _check(_libc.setns(self.namespace, CLONE_NEWNET))


class Network:
    def __init__(self, names):
        self._router = Host("", os.open("/proc/self/ns/net", os.O_RDONLY))
        self._rule_numbers = itertools.cycle(range(1, 30_000))
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        self.hosts = {name: self._add_host(number) for number, name in enumerate(names)}

    def _add_host(self, number):
        _check(_libc.unshare(CLONE_NEWNET))
        host = Host(f"10.0.{number}.2", os.open("/proc/self/ns/net", os.O_RDONLY))
        port, gateway = f"port{number}", f"10.0.{number}.1"
        router = f"/proc/{os.getpid()}/fd/{self._router.namespace}"
        _batch(
            "ip",
            f"link add name wire mtu 9000 type veth peer name {port} mtu 9000 netns {router}",
            "link set dev lo up",
            "link set dev wire up",
            f"address add {host.address}/24 dev wire",
            f"route add default via {gateway}",
        )
        self._router.enter()
        _batch("ip", f"address add {gateway}/24 dev {port}", f"link set dev {port} up")
        _batch("tc", f"qdisc add dev {port} root tbf rate {MEGABITS}mbit burst 64kb limit 8mb")
        return host

    @contextlib.contextmanager
    def dropping(self, ways):
        """The router drops the packets of each (sender, receiver), and tells neither."""
        rules = [
            f"priority {next(self._rule_numbers)} blackhole"
            f" from {self.hosts[sender].address} to {self.hosts[receiver].address}"
            for sender, receiver in ways
        ]
        _batch("ip", *(f"rule add {rule}" for rule in rules))
        yield
        _batch("ip", *(f"rule delete {rule}" for rule in rules))
