"""Draws faults from a seed. An episode is a few faults that overlap, after which all is healed."""

import random
from dataclasses import dataclass

import cluster

KINDS = (
    ("kill", "trainer"),
    ("kill", "reader"),
    ("kill", "keeper"),
    ("kill", "registry"),
    ("close", "any"),
    ("replace", "job"),
    ("freeze", "trainer"),
    ("freeze", "reader"),
    ("freeze", "registry"),
    ("freeze", "any"),
    ("partition", "trainer"),
    ("partition", "reader"),
    ("partition", "registry"),
    ("partition", "any"),
)
"""Dealt like a deck of cards, so that this many faults in a row have each kind."""

SECONDS = {0.05: 20, 0.4: 25, 1.5: 25, 4: 27, 15: 3}
"""With their weights. From 1.5 s a fault outlasts patience and failover, from 4 s the registry's
silence limit, and at 15 s the limits on connecting, on announcing, and of TCP itself."""


@dataclass(frozen=True)
class Fault:
    action: str
    victims: tuple[str, ...]
    delay: float
    seconds: float
    ways: tuple[tuple[str, str], ...] = ()
    """The (sender, receiver) hosts that a partition cuts."""

    def __str__(self):
        ways = " ".join(f"{sender}>{receiver}" for sender, receiver in self.ways)
        return f"{self.action} {'+'.join(self.victims)} for {self.seconds} s {ways}".strip()


def _candidates(backend, action, role, episode):
    registries = cluster.REGISTRIES[backend]
    names = {
        "trainer": cluster.TRAINERS,
        "reader": cluster.READERS,
        "keeper": ["keeper"],
        "registry": registries,
        "any": [*cluster.names(backend), *["keeper"] * 4, "clerk"],
    }
    groups = [cluster.TRAINERS] if role == "job" else [(name,) for name in names[role]]
    harmed = {name for fault in episode for name in fault.victims}
    barred = set(registries) - harmed if harmed & set(registries) else set()
    if action != "partition":
        barred |= {name for fault in episode if not fault.ways for name in fault.victims}
    if action in ("kill", "close"):
        barred |= set(cluster.LONG_LIVED)
    # A host that is cut off while its process dies is one that vanishes, so favour a second blow.
    groups += [group for group in groups if harmed.issuperset(group)] * 2
    return [group for group in groups if barred.isdisjoint(group)]


def _ways(dice, backend, victim):
    host = cluster.host_of(victim)
    others = [other for other in cluster.hosts(backend) if other != host]
    registries = [other for other in others if other in cluster.REGISTRIES[backend]]
    rest = [other for other in others if other not in registries]
    cut = dice.choice([others, others, registries or others, rest, dice.sample(others, 3)])
    outward, inward = [(host, other) for other in cut], [(other, host) for other in cut]
    return tuple(dice.choice([outward + inward] * 3 + [outward, inward]))


def episodes(backend, seed, faults):
    dice = random.Random(seed)
    deck = []
    while faults > 0:
        episode = []
        for _ in range(min(faults, dice.choice([1, 2, 3, 3, 4]))):
            deck = deck or dice.sample(KINDS, len(KINDS))
            candidates = _candidates(backend, *deck[-1], episode)
            if not candidates:
                break
            action, _ = deck.pop()
            victims = dice.choice(candidates)
            seconds = dice.choices(list(SECONDS), SECONDS.values())[0]
            ways = _ways(dice, backend, victims[0]) if action == "partition" else ()
            episode.append(Fault(action, victims, dice.uniform(0, 0.8), seconds, ways))
        faults -= len(episode)
        yield episode
