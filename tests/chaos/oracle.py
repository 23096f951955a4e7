"""Judges what the calls returned, and how the processes grow. roles.py checks the bytes."""

import collections

import shardwire as sw

EXCUSES = {
    "pull": (sw.Timeout, sw.PeerLost, sw.VersionRevoked),
    "stage": (sw.Timeout, sw.PeerLost, sw.VersionRevoked),
    "commit": (),
    "tamper": (),
    "get": (sw.Timeout, sw.PeerLost, sw.VersionRevoked, sw.KeyNotFound),
    "update": (),
}
"""The errors that a fault may cause in a call. No fault damages data, so VerifyFailed is none."""
USUAL_EXCUSES = (sw.Timeout, sw.PeerLost)

WINDOW = 8
GROWTH_ALLOWED = {"fd": 24, "task": 4}
"""Connections to replicas, and the threads of a pool, start when they are first needed."""


class Oracle:
    def __init__(self, slack, journal):
        self.violations = []
        self.worst_overrun = 0.0
        self.worst_growth = dict.fromkeys(GROWTH_ALLOWED, 0)
        self._slack = slack
        self._journal = journal
        self._deleted = set()
        self._newest_job = {}
        self._counts = collections.defaultdict(list)

    def _violated(self, who, what):
        self._journal.note(who, f"VIOLATION: {what}")
        self.violations.append(f"{who}: {what}")

    def check_call(self, who, method, outcome, healed):
        error = outcome.error
        if outcome.complaint:
            self._violated(who, outcome.complaint)
        elif error and healed:
            self._violated(who, f"the first {method} after healing failed: {error!r}")
        elif error and not isinstance(error, EXCUSES.get(method, USUAL_EXCUSES)):
            self._violated(who, f"no fault explains this error of {method}: {error!r}")

    def check_deadline(self, who, method, seconds_awake, timeout):
        overrun = seconds_awake - timeout
        self.worst_overrun = max(self.worst_overrun, overrun)
        if overrun > self._slack:
            self._violated(who, f"{method} returned {overrun:.2f} s after its deadline")

    def check_pulled(self, child, pulled, wanted):
        version = pulled.version
        if version < wanted.get("min_version", 0) or version != wanted.get("version", version):
            self._violated(child.name, f"it asked for {wanted}, and got version {version}")
        if pulled.job < self._newest_job.get(child, 0):
            self._violated(child.name, f"it went back to job {pulled.job}, which was superseded")
        self._newest_job[child] = pulled.job

    def note_deleted(self, key):
        self._deleted.add(key)

    def check_listed(self, who, keys):
        for key in self._deleted.intersection(keys):
            self._violated(who, f"'{key}' is back after it was deleted")
            self._deleted.remove(key)

    def check_growth(self, child):
        """The fewest of late, against the most at the start: dead peers' connections linger."""
        for folder, allowed in GROWTH_ALLOWED.items():
            counts = self._counts[child, folder]
            counts.append(child.count(folder))
            growth = min(counts[-WINDOW:]) - max(counts[:WINDOW])
            self.worst_growth[folder] = max(self.worst_growth[folder], growth)
            if growth > allowed:
                self._violated(child.name, f"it leaks: /proc/PID/{folder} held {counts}")
                counts.clear()
