"""Harms a cluster in network namespaces with faults drawn from a seed, and checks every call."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import time

import network
import schedule
import vanishing
from child import Broken
from cluster import REGISTRIES, Cluster
from director import Director
from journal import Journal
from oracle import Oracle
from sabotage import SABOTAGES
from tally import Tally
from workload import Workload

SCRATCH = "/dev/shm"
"""Gets a file system of the run's own, for etcd's data."""


def parse():
    parser = argparse.ArgumentParser(prog="./dev chaos", description=__doc__)
    add = parser.add_argument
    add("--faults", type=int, default=100, metavar="N")
    add("--seed", type=int, default=1, metavar="S")
    add("--registry", choices=REGISTRIES, default="embedded")
    add("--slack", type=float, default=1, help="seconds by which a call may miss its deadline")
    add("--verbose", action="store_true", help="show every episode, not only those that go wrong")
    add("--sabotage", choices=SABOTAGES, help="break a guarantee on purpose")
    add("--vanish", action="store_true", help="instead, time the leases of a host that vanishes")
    return parser.parse_args()


async def play(arguments, cluster, journal):
    start = time.monotonic()
    oracle, tally = Oracle(arguments.slack, journal), Tally()
    workload = Workload(cluster, arguments.seed, oracle, tally, journal)
    director = Director(cluster, workload, oracle, tally, journal)
    try:
        await director.start()
        shown = 0
        for episode in schedule.episodes(arguments.registry, arguments.seed, arguments.faults):
            await director.play(episode)
            if len(oracle.violations) > shown:
                journal.show()
            shown = len(oracle.violations)
            journal.forget()
    except Broken as error:
        oracle.violations.append(str(error))
        await asyncio.sleep(0.5)  # For its last words.
        journal.show()
    return tally.as_dict() | {
        "seconds": round(time.monotonic() - start),
        "worst overrun": round(oracle.worst_overrun, 2),
        "worst growth": oracle.worst_growth,
        "violations": oracle.violations,
    }


async def vanish(cluster):
    seconds = await vanishing.time_leases(cluster)
    late = [name for name in seconds if seconds[name] > vanishing.LIMIT]
    return {"seconds leased": seconds, "violations": [f"{name} kept a lease" for name in late]}


async def run(arguments):
    journal = Journal(arguments.verbose)
    stand_ins = SABOTAGES.get(arguments.sabotage)
    cluster = Cluster(arguments.registry, arguments.seed, SCRATCH, journal, stand_ins)
    result = await (vanish(cluster) if arguments.vanish else play(arguments, cluster, journal))
    for topic, value in result.items():
        print(json.dumps({topic: value}))
    sys.stdout.flush()
    # The kernel ends every other process with this one.
    os._exit(1 if result["violations"] else 0)


if __name__ == "__main__":
    arguments = parse()
    network.isolate()
    subprocess.run(["mount", "-t", "tmpfs", "scratch", SCRATCH], check=True)
    os.environ.update(SHARDWIRE_TOKEN=os.urandom(16).hex(), SHARDWIRE_LOG="debug")
    os.environ.setdefault("SHARDWIRE_SILENCE_LIMIT", "2")
    asyncio.run(run(arguments))
