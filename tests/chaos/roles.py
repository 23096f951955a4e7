"""What the processes do with shardwire. An assertion that fails here is a violation."""

import os
import random
import time
from dataclasses import dataclass, field

import numpy as np

import shardwire as sw
from model import BLOCK, FP8_KEY, KEYS, Cell, Model, Weights, style_of

TRAINERS = 4
PATIENCE = 1.0
FAILOVER_AFTER = 0.6
RELEASE_PERIOD = 16
"""Each trainer lets go of its memory once in so many steps."""
REGISTRY_PORT = 7000
_PEER_PORT = 7001


def connected(kind, registry, **options):
    """A new volume or client fails at once while the registry is away, so this tries on."""
    while True:
        try:
            return kind(registry, **options)
        except (sw.PeerLost, sw.Timeout):
            time.sleep(0.1)


def become_etcd(address, addresses, folder):
    cluster = ",".join(f"{member}=http://{member}:{_PEER_PORT}" for member in addresses)
    clients, peers = f"http://{address}:{REGISTRY_PORT}", f"http://{address}:{_PEER_PORT}"
    command = (
        f"etcd --name {address} --data-dir {folder}/{address} --initial-cluster {cluster}"
        f" --listen-client-urls {clients} --advertise-client-urls {clients}"
        f" --listen-peer-urls {peers} --initial-advertise-peer-urls {peers}"
        " --auto-compaction-mode periodic --auto-compaction-retention 1m"
        " --logger zap --log-level error"
    )
    os.execvp("etcd", command.split())


class Trainer:
    MEMORIES = ("volume", "caller", "transposed")

    def __init__(self, registry, job, cell, listen=None, memory="volume", patience=PATIENCE):
        self._job, self._rank, style = job, cell.number, style_of(job)
        self._volume = connected(sw.Volume, registry, listen=listen)
        allocate = {
            "volume": self._volume.empty,
            "caller": np.zeros,
            "transposed": lambda shape, dtype: np.zeros(shape, dtype, order="F"),
        }
        self.weights = Model(cell, allocate[memory], style.quantises)
        self.share = self._volume.share(
            "model",
            self.weights.parts,
            rank=cell.number,
            world_size=TRAINERS,
            run=f"job{job}",
            patience=patience,
            copy=style.copy,
            delta=style.delta,
            quantize=sw.BlockFP8(FP8_KEY, (BLOCK, BLOCK)) if style.quantises else None,
        )

    def step(self, version):
        for key in range(KEYS):
            self.weights.write(key, self._job, version)
            time.sleep(0.01)
        self.weights.write_fp8(self._job, version)

    def update(self, version):
        if (version + self._rank) % RELEASE_PERIOD == 0:
            self.share.release()
        with self.share.update(version):
            self.step(version)

    def leases(self):
        return self._volume.counters()["leases"]

    def close(self):
        self._volume.close()


@dataclass
class Pulled:
    job: int
    version: int
    failovers: int
    sources: set[str]
    delta_sources: set[str] = field(default_factory=set)
    was_flipped: bool = False
    """A bit of the destination had been flipped."""


class Destination:
    def __init__(self, client, cell, reshare):
        self.weights = Model(cell)
        self.subscription = client.subscribe(
            "model", self.weights.parts, reshare=reshare, patience=PATIENCE
        )
        self._left = self.weights.snapshot()
        self._staged = None
        self._is_flipped = False

    def _is_as_left(self):
        return self.weights.snapshot() == self._left

    def check_at_rest(self):
        late = not self._is_as_left()
        self._left = self.weights.snapshot()
        assert not late, "a late write: the destination changed after its pull had returned"

    def _check_after(self, error):
        if error.partial:
            assert self.subscription.version is None, f"a version is claimed after: {error}"
        else:
            assert self._is_as_left(), f"the destination was touched, unreported, by: {error}"

    def tamper(self, how, seed):
        if how == "sleep":
            self.subscription.release()
        self.subscription.retract()  # As anyone must who changes weights that are reshared.
        self._is_flipped = how == "flip"
        if self._is_flipped:
            self.weights.flip_a_bit(random.Random(seed))
        else:
            self.weights.poison()
        self._left = self.weights.snapshot()

    def pull(self, options):
        try:
            report = self.subscription.pull(**options)
        except sw.Error as error:
            self._check_after(error)
            raise
        finally:
            self._left = self.weights.snapshot()
        return self._checked(report)

    def stage(self, options):
        held = self.subscription.version
        try:
            self._staged = self.subscription.stage(**options)
        except sw.Error as error:
            if error.partial:
                raise AssertionError(f"a stage claims to have written: {error}") from error
            raise
        finally:
            assert self._is_as_left(), "a stage changed the live weights"
            assert self.subscription.version == held, "a stage changed the live version"
        assert self.subscription.staged_version == self._staged.version, "another version is staged"

    def commit(self):
        self.check_at_rest()
        version = self.subscription.commit()
        self._left = self.weights.snapshot()
        assert version == self._staged.version, f"it committed {version}, and staged another"
        return self._checked(self._staged)

    def _checked(self, report):
        was_flipped, self._is_flipped = self._is_flipped, False
        job, version = self.weights.stamp()
        assert version == report.version, f"wrong weights: {version}, reported as {report.version}"
        assert version == self.subscription.version, "the subscription claims another version"
        sources = {way.source for way in report.sources}
        delta_sources = {way.source for way in report.sources if way.method == "delta"}
        return Pulled(job, version, report.failovers, sources, delta_sources, was_flipped)


class Reader:
    def __init__(self, registry, cell, reshare=False, verify=False):
        self._verify = verify
        self._client = connected(sw.Client, registry, failover_after=FAILOVER_AFTER)
        # Taking turns leaves a destination at rest for long enough that a late write shows.
        count = 1 if reshare else 4
        self.destinations = [Destination(self._client, cell, reshare) for _ in range(count)]

    def _next(self):
        for destination in self.destinations:
            destination.check_at_rest()
        return self.destinations[0]

    def _take_turn(self):
        destination = self._next()
        self.destinations.append(self.destinations.pop(0))
        return destination

    def tamper(self, how, seed):
        self._next().tamper(how, seed)

    def pull(self, timeout, wanted):
        return self._take_turn().pull({**wanted, "timeout": timeout, "verify": self._verify})

    def stage(self, timeout, wanted):
        self._take_turn().stage({**wanted, "timeout": timeout, "verify": self._verify})

    def commit(self):
        return self.destinations[-1].commit()

    def close(self):
        self._client.close()


class Keeper:
    """Owns plain keys."""

    def __init__(self, registry):
        self._volume = connected(sw.Volume, registry, patience=PATIENCE)
        self._value = Weights(Cell(2), keys=1)

    def put(self, timeout, key, version):
        self._value.write(0, 0, version)
        self._volume.put(key, self._value.tensors[0], version=version, timeout=timeout)

    def close(self):
        self._volume.close()


class Clerk:
    """Reads and deletes plain keys."""

    def __init__(self, registry):
        self._client = connected(sw.Client, registry, failover_after=FAILOVER_AFTER)

    def get(self, timeout, key):
        value = Weights(Cell(2), keys=1)
        report = self._client.get_batch({key: value.tensors[0]}, timeout=timeout)
        assert value.stamp() == (0, report.version), f"wrong weights in '{key}'"

    def wait(self, timeout, key, version):
        self._client.wait(key, min_version=version, timeout=timeout)

    def delete(self, timeout, key):
        return self._client.delete_key(key, timeout=timeout)

    def keys(self, timeout):
        return self._client.keys("key/", timeout=timeout)

    def close(self):
        self._client.close()
