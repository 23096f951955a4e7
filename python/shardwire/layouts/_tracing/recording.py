"""What one run of a loader on stand-ins would have done to real memory."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from shardwire.layouts._tracing.geometry import Region, Strided
from shardwire.layouts._tracing.stand_ins import Keys, Origin


@dataclass(eq=False)
class Write:
    """A change that the loader asked for, and that was not made."""

    region: Region
    keys: Keys
    """Those that it depends on, and the one that the loader was at."""
    signature: Hashable
    """Equal for two writes that put the same values in the same place."""
    reason: str
    """What the loader does, if this is no plain copy."""
    target: torch.Tensor | None = None
    """The view that it writes, or the tensor that it replaces."""
    source: tuple[Origin, Strided] | None = None
    """Set if it copies a view of a key's elements into `target`."""
    constant: complex | None = None
    """Set if it fills `target` with this."""


class Read(NamedTuple):
    """A use of the values of memory that was there before the trace."""

    region: Region
    keys: Keys
    was_real: bool
    """The loader got the values that are there now, and may have acted on them in any way."""


@dataclass
class Recording:
    writes: list[Write] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    kept: Keys = frozenset()
    """The keys of which the loader kept a tensor."""
    stops: list[tuple[Keys, str]] = field(default_factory=list)
    """Where the loader needed values, and why. If there is any, the rest is incomplete."""
    taken: int = 0
    """How many keys the loader took."""
