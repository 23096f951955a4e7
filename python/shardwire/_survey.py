"""What `Client.survey` returns: the models, volumes and readers that a registry lists."""

from dataclasses import dataclass
from typing import Any, Literal

from shardwire._arguments import Shape
from shardwire._results import KeyInfo, key_info_from
from shardwire._slices import Slice


@dataclass(frozen=True)
class Gap:
    """What one version of one key lacks."""

    key: str
    version: int
    shape: Shape
    """The global shape."""
    regions: tuple[Slice, ...]
    """The boxes that no shard holds."""
    conflict: str
    """If its shards disagree on a type: how. There are no regions then."""


@dataclass(frozen=True)
class VersionInfo:
    """A version that some rank of a run offers."""

    version: int
    missing_ranks: tuple[int, ...]
    """Ranks that have yet to publish it, or are gone."""
    passed_ranks: tuple[int, ...]
    """Ranks that offer only later versions."""
    gaps: tuple[Gap, ...]
    """Leaves out keys that only absent ranks hold, since the registry does not know them."""

    @property
    def complete(self) -> bool:
        """Whether every rank offers it, and their shards leave no gap."""
        return not (self.missing_ranks or self.passed_ranks or self.gaps)


@dataclass(frozen=True)
class RankInfo:
    """A rank of a run that has called `share`."""

    rank: int
    volume: str
    """Its address. Empty until the rank publishes."""
    versions: tuple[int, ...]
    """The versions that it last announced as on offer."""


@dataclass(frozen=True)
class RunInfo:
    """One start of the training job that shares a model."""

    id: str
    name: str
    """The `run=` of `share`."""
    state: Literal["current", "diminished", "incomplete", "superseded"]
    """The first two are read. A diminished run has lost ranks, and serves what the others hold."""
    world_size: int
    keys: int
    bytes: int
    """The total size of the whole tensors."""
    absent_ranks: tuple[int, ...]
    """Ranks that have not called `share`, or are gone."""
    ranks: tuple[RankInfo, ...]
    versions: tuple[VersionInfo, ...]
    """Newest first."""


@dataclass(frozen=True)
class ModelInfo:
    """The name of a share, and the runs that use it."""

    name: str
    runs: tuple[RunInfo, ...]
    """The one that is read, if any, comes first."""


@dataclass(frozen=True)
class VolumeInfo:
    """A volume that is connected to the registry."""

    id: str
    """As in its metrics."""
    address: str
    host: str
    pid: int
    shards: int
    bytes: int
    """The total size of its shards."""


@dataclass(frozen=True)
class ReaderInfo:
    """A subscription."""

    id: str
    model: str
    connected: bool
    """False for one that has pulled and is gone. Only its `version` and `run` are then known."""
    client: str
    """The id in its client's metrics."""
    host: str
    pid: int
    version: int | None
    """The last version that it has pulled."""
    run: str
    """The id of that version's run."""
    reshares_at: str
    """An address, if it reshares."""
    offers: int | None
    """The version that it serves there, which may still be arriving."""


@dataclass(frozen=True)
class Survey:
    """What a registry lists at one moment, from `Client.survey`."""

    models: tuple[ModelInfo, ...]
    volumes: tuple[VolumeInfo, ...]
    readers: tuple[ReaderInfo, ...]
    keys: tuple[KeyInfo, ...]
    incomplete_puts: tuple[Gap, ...]
    """Includes keys that can still be read in an older version."""


def _gaps_from(gaps: Any) -> tuple[Gap, ...]:
    return tuple(
        Gap(key, version, shape, tuple(Slice(*region) for region in regions), conflict)
        for key, version, shape, regions, conflict in gaps
    )


def _run_from(fields: Any) -> RunInfo:
    id, name, state, world_size, keys, size, absent, ranks, versions = fields
    ranks = tuple(RankInfo(*rank) for rank in ranks)
    versions = tuple(
        VersionInfo(version, missing, passed, _gaps_from(gaps))
        for version, missing, passed, gaps in versions
    )
    return RunInfo(id, name, state, world_size, keys, size, absent, ranks, versions)


def survey_from(fields: Any) -> Survey:
    models, volumes, readers, keys, incomplete_puts = fields
    return Survey(
        tuple(ModelInfo(name, tuple(map(_run_from, runs))) for name, runs in models),
        tuple(VolumeInfo(*volume) for volume in volumes),
        tuple(ReaderInfo(*reader) for reader in readers),
        tuple(map(key_info_from, keys)),
        _gaps_from(incomplete_puts),
    )
