"""Decides from a recording which keys are plain copies."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardwire._arguments import Shape
from shardwire._parts import Part
from shardwire.layouts._tracing import geometry
from shardwire.layouts._tracing.recording import Read, Recording, Write
from shardwire.layouts._tracing.stand_ins import Keys

Types = Mapping[str, tuple[torch.dtype, Shape]]

# Casts to and from FP8 types have no one meaning at the ends of the range.
_CAST_TYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_MOST_BOXES = 128  # Of one copy: enough for a box per head, and not for one per row.


class Options(NamedTuple):
    """Those of `trace`."""

    cast: bool
    incremental: bool
    fills_padding: bool


class Staging:
    """The keys that must be staged and why, and which of them the loader needs in one call."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}
        self._leaders: dict[str, str] = {}

    def add(self, keys: Iterable[str], reason: str) -> None:
        first = None
        for key in keys:
            self.reasons.setdefault(key, f"the loader {reason}")
            leader = self._leader(key)
            first = leader if first is None else first
            self._leaders[leader] = first

    def sets(self, order: Iterable[str]) -> list[list[str]]:
        found: dict[str, list[str]] = {}
        for key in order:
            if key in self.reasons:
                found.setdefault(self._leader(key), []).append(key)
        return list(found.values())

    def _leader(self, key: str) -> str:
        while (leader := self._leaders.get(key, key)) != key:
            self._leaders[key] = self._leaders.get(leader, leader)
            key = leader
        return key


def _parts_of(write: Write, types: Types, cast: bool) -> list[Part] | str:
    """The Parts that do what the write does, or else why there are none."""
    if write.source is None or write.target is None:
        return write.reason
    (key, clones, dtypes), view = write.source
    if len(dtypes) > 1 and not (cast and len(dtypes) == 2 and set(dtypes) <= _CAST_TYPES):
        return "casts it from " + " to ".join(str(each).removeprefix("torch.") for each in dtypes)
    copy: geometry.Copy | None = geometry.copy_between(view, write.target.stride())
    for layout, original in clones:
        copy = copy and geometry.from_original(copy, layout, original)
    shape = types[key][1]
    boxes = copy and geometry.boxes_of(copy, shape, _MOST_BOXES)
    if not boxes or write.region.overlaps_itself():
        return write.reason
    start = write.target.storage_offset()
    return [
        Part(key, write.target.as_strided(sizes, strides, start + offset), box, shape)
        for box, (sizes, strides, offset) in boxes
    ]


def _changes_nothing(write: Write) -> bool:
    """Whether it is a fill of memory that has that value already, as padding mostly has."""
    if write.constant is None or write.target is None:
        return False
    if write.target.is_meta:
        return True
    bits = write.target.contiguous().view(-1).view(torch.uint8).view(write.target.numel(), -1)
    return bool((bits == write.target.new_empty(1).fill_(write.constant).view(torch.uint8)).all())


def note_stale_reads(recording: Recording) -> None:
    """Adds a stop wherever the loader got old values of memory that it also writes."""
    reads = dict.fromkeys(read for read in recording.reads if read.was_real)
    if not reads:
        return
    for left, right in _overlaps([*reads, *recording.writes]):
        recording.stops.append((left.keys | right.keys, "reads what its destination held before"))


def _overlaps(events: Sequence[Read | Write]) -> Iterable[tuple[Any, Any]]:
    """The pairs of a write and a read that may overlap. Many reads of one region count once."""
    merged: dict[geometry.Region, Keys] = {}
    for read in (event for event in events if isinstance(event, Read)):
        merged[read.region] = merged.get(read.region, Keys()) | read.keys
    items: list[tuple[geometry.Region, Read | Write]]
    items = [(region, Read(region, keys, False)) for region, keys in merged.items()]
    items += [(event.region, event) for event in events if isinstance(event, Write)]
    return (pair for pair in geometry.overlapping(items) if type(pair[0]) is not type(pair[1]))


class Verdict:
    """Sorts the writes of a complete recording into Parts, padding, and the loader's own work."""

    def __init__(
        self, recording: Recording, types: Types, staging: Staging, options: Options
    ) -> None:
        self._recording = recording
        # A key that is copied to one place twice, as into tied weights, needs one Part.
        unique = {(w.signature if w.source else w): w for w in recording.writes}
        writes = list(unique.values())
        contested = set()
        for left, right in geometry.overlapping([(write.region, write) for write in writes]):
            contested |= {left, right}
            changed = next((each for each in (left, right) if each.source is None), None)
            reason = changed.reason if changed else "writes its destination more than once"
            staging.add(left.keys | right.keys, reason)
        if recording.reads:
            for left, right in _overlaps([*recording.reads, *writes]):
                contested.add(left if isinstance(left, Write) else right)
                staging.add(left.keys | right.keys, "reads its destination")
        for key in recording.kept:
            staging.add([key], "keeps it")

        parts: dict[Write, list[Part]] = {}
        self.padding: list[Write] = []
        has_work_for_no_key = False
        for write in writes:
            is_padding = write.constant is not None and write not in contested
            if is_padding and (options.fills_padding or _changes_nothing(write)):
                self.padding.append(write)
            elif isinstance(outcome := _parts_of(write, types, options.cast), list):
                parts[write] = outcome
            else:
                staging.add(write.keys, outcome)
                has_work_for_no_key |= not write.keys
        # A fill that is then overwritten says nothing about which keys were there.
        self.written = [
            write.target
            for write in writes
            if write.target is not None
            and (write.keys if write.constant is None else write not in contested)
        ]
        if has_work_for_no_key and not staging.reasons and types:
            smallest = min(types, key=lambda key: torch.Size(types[key][1]).numel())
            staging.add([smallest], "has work of its own to do, and so must be called")
        direct = [write for write, found in parts.items() if found[0].key not in staging.reasons]
        self.parts = [part for write in direct for part in parts[write]]
        self._direct = {write.signature for write in direct}

    def is_matched_by(self, calls: Iterable[Recording]) -> bool:
        """Whether these runs together do just what the recorded one did, less the Parts."""
        padding = {write.signature for write in self.padding}
        left: Counter[Hashable] = Counter(write.signature for write in self._recording.writes)
        for signature in self._direct | padding:
            del left[signature]
        reads = {(read.region, read.was_real) for read in self._recording.reads}
        for call in calls:
            if call.stops or not call.kept <= self._recording.kept:
                return False
            if any((read.region, read.was_real) not in reads for read in call.reads):
                return False
            left.subtract(w.signature for w in call.writes if w.signature not in padding)
        return not any(left.values())
