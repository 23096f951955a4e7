"""Times how long the leases of a reader outlive its host. It takes most of a minute."""

import asyncio
import time

from cluster import REGISTRIES, TRAINERS, hosts
from model import STYLES, Cell, Style

LIMIT = 30
IN_PLACE_JOB = STYLES.index(Style())
STEP_AFTER = {"trainer0": None, "trainer1": 5, "trainer2": 12, "trainer3": 24}
"""When each publishes what the reader waits for. The grant is data that nobody acknowledges, which
makes TCP count the silence anew. The first has published, so its connection stays idle."""


async def _leases(trainer):
    return (await trainer.call("leases")).value


async def _seconds_leased(trainer, step_after, since):
    while await _leases(trainer) > 0:
        if step_after is not None and time.monotonic() > since + step_after:
            step_after = None
            await trainer.call("update", 2)
        if time.monotonic() > since + 3 * LIMIT:
            break
        await asyncio.sleep(0.1)
    return round(time.monotonic() - since, 1)


async def time_leases(cluster):
    """The seconds for each trainer."""
    for name in REGISTRIES[cluster.backend]:
        cluster.start(name)
    for rank, name in enumerate(TRAINERS):
        cluster.start(name, cell=Cell(2, 2, rank), patience=3600, job=IN_PLACE_JOB)
        await cluster.children[name].call("update", 1 if STEP_AFTER[name] else 2)
    cluster.start("reader2", cell=Cell())
    pull = asyncio.ensure_future(cluster.children["reader2"].call("pull", 3600, {"version": 2}))
    trainers = [cluster.children[name] for name in TRAINERS]
    while not all([await _leases(trainer) for trainer in trainers]):
        await asyncio.sleep(0.1)
    await asyncio.sleep(0.2)
    others = [host for host in hosts(cluster.backend) if host != "reader2"]
    ways = [way for other in others for way in (("reader2", other), (other, "reader2"))]
    with cluster.network.dropping(ways):
        since = time.monotonic()
        waits = (_seconds_leased(each, STEP_AFTER[each.name], since) for each in trainers)
        seconds = await asyncio.gather(*waits)
    pull.cancel()
    return dict(zip(TRAINERS, seconds, strict=True))
