"""What reads and look-ups return."""

from dataclasses import dataclass
from typing import Any, Literal

from shardwire import _native
from shardwire._arguments import Shape


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """Tensor data alone: packet headers, control messages and version checks are left out."""

    transport: str
    """Several are joined by "+"; "none" if no byte had to move. So is `method`."""
    method: str
    useful_bytes: int
    wire_bytes: int
    operations: int
    """Work requests, TCP requests or memory copies."""
    staging_bytes: int
    """The most staging memory held at once, at both ends."""
    nics: str = ""
    """This process's RDMA ports that carried it, as in "mlx5_0:1+mlx5_1:1". Empty if unknown."""
    peer_nics: str = ""
    """Likewise, at the other end."""


@dataclass(frozen=True, kw_only=True)
class SourceTraffic(Traffic):
    """The traffic from one volume by one transport and one method."""

    source: str
    seconds: float = 0
    """Until the volume had sent all its bytes, in this way and in others."""


@dataclass(frozen=True, kw_only=True)
class Report(Traffic):
    """What a read or a pull did."""

    version: int
    """The highest, if a batch read keys of several versions."""
    wait_seconds: float
    """Of a pull: waiting for its version, and for its group."""
    plan_seconds: float
    """Planning, connecting and registering."""
    transfer_seconds: float
    """From the first read to the version check."""
    sources: tuple[SourceTraffic, ...]
    missing_keys: tuple[str, ...]
    """Left untouched by a subscription that is not strict."""
    failovers: int
    """How often a replica took over from a source mid-read."""
    unread_keys: tuple[str, ...] = ()
    """Of a pull: published, and not read by this subscription."""
    unrestored_buffers: tuple[str, ...] = ()
    """Of a pull: the module's non-persistent buffers, such as `inv_freq`, which it leaves alone."""
    run: str = ""
    """Of a pull: the id of the run that published the version, as in `RunInfo`."""
    run_revision: int = 0
    """Rises whenever ranks of a run start anew, after which its versions may be used again."""
    staged_bytes: int = 0
    """Of a pull: the useful bytes that went through its buffer, to be cast, reordered or loaded."""
    slowest_source: str = ""
    """The one that took longest. Empty if no byte had to move."""
    slowest_bytes_per_second: float = 0
    """Its wire bytes over that time."""

    def explain(self) -> str:
        """A table with a row for each source, the totals, and the slowest source."""
        return _native.explain(self)


@dataclass(frozen=True, kw_only=True)
class Fetched:
    """New tensors and bytes by key, with the version of each."""

    values: dict[str, Any]
    versions: dict[str, int]
    report: Report


@dataclass(frozen=True)
class ShardInfo:
    """The slice of a key that one volume holds."""

    volume: str
    slice: str
    """For people to read, such as "[0:4, 0:8]"."""
    local_shape: Shape


@dataclass(frozen=True, kw_only=True)
class KeyInfo:
    """A key's type, version and shards, as the registry lists them."""

    key: str
    kind: Literal["tensor", "bytes"]
    dtype: str
    """PyTorch's name, such as "bfloat16"."""
    shape: Shape
    memory_format: Literal["contiguous", "channels_last", "preserve"]
    requires_grad: bool
    pinned: bool
    version: int
    shards: tuple[ShardInfo, ...]
    missing: str
    """Why the key cannot be read yet. Empty if it can."""

    @property
    def readable(self) -> bool:
        """Whether its shards cover the whole tensor."""
        return not self.missing


def report_from(fields: dict[str, Any]) -> Report:
    sources = tuple(SourceTraffic(**source) for source in fields["sources"])
    return Report(**{**fields, "sources": sources})


def key_info_from(fields: dict[str, Any]) -> KeyInfo:
    shards = tuple(ShardInfo(*shard) for shard in fields["shards"])
    return KeyInfo(**{**fields, "shards": shards})
