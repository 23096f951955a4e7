"""Processes as hosts with rate-limited links.

Each gets a network namespace, and a link to one bridge that tc tbf limits both ways. All of that
lies inside a namespace of the benchmark's own, so the host's network is not touched.
"""

import ctypes
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

CLONE_NEWNET = 0x40000000
ISOLATE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
REGISTRY = "10.0.0.1:7000"


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def _limit(link: str, megabits: int) -> None:
    # The bucket must hold what the link carries between two timer ticks.
    burst = max(64, megabits // 8)
    _run(f"tc qdisc add dev {link} root tbf rate {megabits}mbit burst {burst}kb latency 100ms")


def isolate() -> None:
    """Starts this program again in a namespace of its own, and makes the bridge there."""
    if os.getpid() != 1:
        os.environ["PATH"] += ":/usr/sbin:/sbin"
        os.execvp(ISOLATE[0], [*ISOLATE, sys.executable, *sys.argv])
    os.environ["SHARDWIRE_TOKEN"] = os.urandom(16).hex()
    _run("ip link set lo up")
    _run("ip link add switch up type bridge")
    _run("ip address add 10.0.0.1/24 dev switch")


def _host(pipe: Connection, number: int, megabits: int, role: Callable[[Connection], None]) -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    pipe.send("isolated")
    pipe.recv()
    _run(f"ip address add 10.0.0.{number + 2}/24 dev wire")
    _run("ip link set wire up")
    if megabits:
        _limit("wire", megabits)
    role(pipe)


def start_host(number: int, megabits: int, role: Callable[[Connection], None]) -> Connection:
    """`role` starts once it is sent any message. A link of 0 megabits has no limit."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=_host, args=(theirs, number, megabits, role), daemon=True)
    process.start()
    theirs.close()
    ours.recv()
    port = f"port{number}"
    _run(f"ip link add {port} up master switch type veth peer name wire netns {process.pid}")
    if megabits:
        _limit(port, megabits)
    return ours


def ask(pipes: list[Connection], message: object) -> list[Any]:
    for pipe in pipes:
        pipe.send(message)
    return [pipe.recv() for pipe in pipes]
