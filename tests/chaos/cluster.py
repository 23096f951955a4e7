"""Who runs where, and how each process starts, or starts again in another form."""

import functools
import random

import roles
import shardwire as sw
from child import Child
from model import Cell
from network import Network

TRAINERS = tuple(f"trainer{rank}" for rank in range(roles.TRAINERS))
READERS = {
    "reader0": {},
    "reader1": {"reshare": True, "verify": True},
    "reader2": {"verify": True},
    "reader3": {"reshare": True},
    "reader4": {"reshare": True},
}
STAGERS = ("reader1", "reader2", "reader4")
"""They mostly stage and commit, and sometimes pull."""
LONG_LIVED = ("reader0", "reader1", "clerk")
"""Never ended, so that a leak adds up. And the clerk is who restores the list of deleted keys."""
REGISTRIES = {"embedded": ("registry",), "etcd": ("etcd0", "etcd1", "etcd2")}

TRAINER_GRIDS = ((2, 1), (1, 2), (2, 1), (1, 2), (2, 2))
"""The last has no replicas."""
READER_CELLS = (Cell(), Cell(), Cell(2, 1, 1), Cell(1, 2, 0), Cell(1, 4, 1))
TRAINER_PORT = 7100


def names(backend):
    return (*REGISTRIES[backend], *TRAINERS, *READERS, "keeper", "clerk")


def host_of(name):
    """One reader shares a host with a trainer, and so reads it through shared memory."""
    return "trainer0" if name == "reader0" else name


def hosts(backend):
    return [name for name in names(backend) if host_of(name) == name]


class Cluster:
    def __init__(self, backend, seed, folder, journal, stand_ins=None):
        """`stand_ins` maps names to the classes that play them in place of the usual ones."""
        self.backend = backend
        self.network = Network(hosts(backend))
        self.children = {}
        self.job = 0
        self._grid = TRAINER_GRIDS[0]
        self._folder = folder
        self._journal = journal
        self._stand_ins = stand_ins or {}
        self._dice = {name: random.Random(f"{seed} {name}") for name in (*names(backend), "job")}
        self._members = [self.address_of(name) for name in REGISTRIES[backend]]
        endpoints = ",".join(f"{member}:{roles.REGISTRY_PORT}" for member in self._members)
        self._registry = f"etcd://{endpoints}" if backend == "etcd" else endpoints

    def address_of(self, name):
        return self.network.hosts[host_of(name)].address

    def begin_job(self):
        self.job += 1
        others = [grid for grid in TRAINER_GRIDS if grid != self._grid]
        self._grid = self._dice["job"].choice(others)

    def start(self, name, **overrides):
        role, options = self._form_of(name)
        options.update(overrides)
        make = functools.partial(self._stand_ins.get(name, role), **options)
        self._journal.note(name, f"starts at {self.address_of(name)} with {options}")
        self.children[name] = Child(name, self.network.hosts[host_of(name)], make, self._journal)

    def _form_of(self, name):
        dice, address = self._dice[name], self.address_of(name)
        if name == "registry":
            return sw.Registry, {"listen": self._registry}
        if name in REGISTRIES["etcd"]:
            options = {"address": address, "addresses": self._members, "folder": self._folder}
            return roles.become_etcd, options
        options = {"registry": self._registry}
        if name in TRAINERS:
            return roles.Trainer, options | {
                "job": self.job,
                "cell": Cell(*self._grid, TRAINERS.index(name)),
                "listen": dice.choice([f"{address}:{TRAINER_PORT}"] * 3 + [None]),
                "memory": dice.choice(roles.Trainer.MEMORIES),
            }
        if name in READERS:
            return roles.Reader, options | READERS[name] | {"cell": dice.choice(READER_CELLS)}
        return {"keeper": roles.Keeper, "clerk": roles.Clerk}[name], options
