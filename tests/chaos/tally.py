"""Counts what a run did, so that one whose faults all missed does not look like a good one."""

import collections
import math
import time

from model import style_of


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
        """Of a pull, or of a stage with its commit."""

        def has_worker(sources):
            return any(source.split(":")[0] in workers for source in sources)

        counts, style = self.counts["versions taken"], style_of(pulled.job)
        counts["all"] += 1
        counts["failed over"] += pulled.failovers > 0
        counts["read from workers"] += has_worker(pulled.sources)
        counts["moved nothing"] += not pulled.sources
        counts["by delta"] += bool(pulled.delta_sources)
        counts["by delta, with copy"] += bool(pulled.delta_sources) and style.copy
        counts["by delta, from workers"] += has_worker(pulled.delta_sources)
        counts["quantised"] += style.quantises
        counts["after a flipped bit"] += pulled.was_flipped
        counts["after a flipped bit, by delta"] += pulled.was_flipped and bool(pulled.delta_sources)

    def as_dict(self):
        return {topic: dict(sorted((+counts).items())) for topic, counts in self.counts.items()}
