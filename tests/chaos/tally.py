"""Counts what a run did, so that one whose faults all missed does not look like a good one."""

import collections
import math
import time


class Tally:
    def __init__(self):
        self.counts = collections.defaultdict(collections.Counter)
        self._spans = []

    def fault_begins(self, fault):
        """Returns its [start, end], of which the caller sets the end."""
        role = "job" if len(fault.victims) > 1 else fault.victims[0].rstrip("0123456789")
        self.counts["faults"].update(["all", fault.action])
        self.counts["victims"][role] += 1
        self.counts["faults"]["during another"] += any(end == math.inf for _, end in self._spans)
        self._spans.append([time.monotonic(), math.inf])
        return self._spans[-1]

    def add_call(self, method, outcome, healed):
        counts = self.counts[method]
        counts["all"] += 1
        counts[type(outcome.error).__name__ if outcome.error else "succeeded"] += 1
        began, ended = outcome.began, outcome.ended
        counts["overlapped a fault"] += any(a < ended and began < b for a, b in self._spans)
        counts["saw a fault begin"] += any(began < start < ended for start, _ in self._spans)
        counts["failed after writing"] += bool(outcome.error and outcome.error.partial)
        counts["first after healing"] += healed

    def add_pulled(self, pulled, workers):
        self.counts["pull"]["failed over"] += pulled.failovers > 0
        hosts = {source.split(":")[0] for source in pulled.sources}
        self.counts["pull"]["read from workers"] += not hosts.isdisjoint(workers)

    def as_dict(self):
        return {topic: dict(sorted((+counts).items())) for topic, counts in self.counts.items()}
