"""Runs a loader on stand-ins as often as it takes to prove a way to load every key."""

from typing import Any, NamedTuple

from shardwire._errors import InvalidArgument
from shardwire._parts import Part
from shardwire.layouts._tracing.interception import Loader, record
from shardwire.layouts._tracing.recording import Recording
from shardwire.layouts._tracing.stand_ins import Keys
from shardwire.layouts._tracing.verdict import Options, Staging, Types, Verdict, note_stale_reads

# Each call costs a run now, and whatever the loader does once per call in every pull.
_MOST_CALLS = 32


class Plan(NamedTuple):
    parts: list[Part]
    reasons: dict[str, str]
    calls: list[list[str]]
    """The staged keys, in the sets that the loader must get together."""
    kept: Keys
    untraced: Keys
    written: list[Any]
    padding: list[tuple[Any, Any]]
    failure: str = ""
    """Why nothing could be proved, so that the loader must get all keys in one call."""


def _unproven(types: Types, failure: str) -> Plan:
    keys = Keys(types)
    return Plan([], dict.fromkeys(types, failure), [list(types)], keys, keys, [], [], failure)


def _merged(sets: list[list[str]], most: int, types: Types) -> list[list[str]]:
    position = {key: index for index, key in enumerate(types)}
    step = -(-len(sets) // most)
    return [
        sorted((key for keys in sets[at : at + step] for key in keys), key=position.__getitem__)
        for at in range(0, len(sets), step)
    ]


def plan(load_weights: Loader, types: Types, options: Options) -> Plan:
    def run(keys: list[str]) -> Recording:
        recording = record(load_weights, types, keys)
        note_stale_reads(recording)
        return recording

    staging = Staging()
    keys, is_whole = list(types), True
    while (recording := run(keys)).stops or not is_whole:
        for stopped, reason in recording.stops:
            # What a loader does once it has seen values is unknown, and may concern any key.
            if not options.incremental or stopped.isdisjoint(keys):
                at = f"at '{min(stopped)}', " if stopped else ""
                return _unproven(types, f"{at}the loader {reason}")
            staging.add(stopped & types.keys(), reason)
        # Find the remaining such keys first, and then run once on all of the others.
        keys = [key for key in keys[recording.taken :] if key not in staging.reasons]
        if is_whole := not (keys and recording.stops):
            keys = [key for key in types if key not in staging.reasons]
    if strangers := Keys().union(*(write.keys for write in recording.writes)) - set(keys):
        return _unproven(types, f"the loader used '{min(strangers)}' from an earlier call")

    untraced = Keys(staging.reasons)
    verdict = Verdict(recording, types, staging, options)
    sets = staging.sets(types)
    reasons = {key: staging.reasons[key] for keys in sets for key in keys}
    padding = [(write.target, write.constant) for write in verdict.padding]
    kept = recording.kept | untraced
    proved = Plan(verdict.parts, reasons, sets, kept, untraced, verdict.written, padding)
    if options.incremental or not sets:
        return proved
    for most in (_MOST_CALLS, 1) if len(sets) > 1 else (1,):
        calls = _merged(sets, most, types)
        try:
            if verdict.is_matched_by(map(run, calls)):
                return proved._replace(calls=calls)
        except InvalidArgument:
            continue  # The loader misses the other keys.
    return _unproven(types, "the loader acts differently when it gets only some of the keys")
