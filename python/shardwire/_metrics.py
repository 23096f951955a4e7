"""Counters, gauges and latency histograms."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from shardwire import _native
from shardwire._arguments import text
from shardwire._errors import InvalidArgument


@dataclass(frozen=True)
class Metric:
    """One series at one moment."""

    name: str
    """Without the "shardwire_" and "_total" that Prometheus text adds."""
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    labels: dict[str, str]
    value: int
    """For a histogram, the number of observations."""
    sum: float = 0
    """The sum of a histogram's observations, in seconds."""
    buckets: tuple[tuple[float, int], ...] = ()
    """(bound in seconds, observations up to that bound). The last bound is infinite."""


class Metered:
    _engine: _native.Registry | _native.Volume | _native.Client | _native.Endpoint

    def counters(self) -> dict[str, int]:
        """The counters and gauges of `metrics` by name, each summed over its labels."""
        return self._engine.counters()

    def metrics(self, labels: Mapping[str, str | int] | None = None) -> list[Metric]:
        """Counters, gauges and latency histograms, for `prometheus_text` or your own exporter.

        Each has `labels`, and this object's `role` and random `id`. Only `id` may be replaced,
        and an empty value leaves a label out.
        """
        if not isinstance(labels, Mapping | None):
            raise InvalidArgument(f"labels must be a dict, not {type(labels).__name__}")
        checked = {
            text(name, "a label's name"): text(
                str(value) if isinstance(value, int) else value, f"the label {name!r}"
            )
            for name, value in (labels or {}).items()
        }
        return [Metric(*fields) for fields in self._engine.metrics(checked)]


def prometheus_text(*sources: Metered | Iterable[Metric]) -> str:
    """One scrape of registries, volumes, clients and endpoints, or of their `metrics()`."""
    fields = []
    for source in sources:
        metrics = source.metrics() if isinstance(source, Metered) else source
        for m in metrics if isinstance(metrics, Iterable) else [metrics]:
            if not isinstance(m, Metric):
                raise InvalidArgument(f"a {type(m).__name__} has no metrics and is not one")
            fields.append((m.name, m.kind, m.help, m.labels, m.value, m.sum, m.buckets))
    return _native.prometheus_text(fields)
