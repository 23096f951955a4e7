"""Carries `dtype_overrides` that name live tensors over to the checkpoint's keys."""

from __future__ import annotations

import glob
import re
from collections import defaultdict
from fnmatch import fnmatchcase

from shardwire._checkpoints._conversion import Conversion
from shardwire._errors import InvalidArgument
from shardwire._tensors.wrappers import inner_key

Overrides = dict[str, str | None]


def _matching(patterns: Overrides, names: list[str]) -> list[tuple[bool, int, str]]:
    """The engine's ranking: a key beats a pattern, and a longer pattern a shorter one."""
    return [
        (pattern == name, len(pattern), pattern)
        for pattern in patterns
        for name in names
        if pattern == name or fnmatchcase(name, pattern)
    ]


def _as_pattern(key: str) -> str:
    """Matches the key alone. The key itself would also ask for quantised tensors to be cast."""
    return f"{glob.escape(key[:-1])}[{key[-1]}]"


def for_checkpoint(overrides: Overrides, conversion: Conversion, prefix: str) -> Overrides:
    """`prefix` is what wrappers put before the live keys."""
    if not conversion:
        return overrides
    rules = {inner_key(pattern): dtype for pattern, dtype in overrides.items()}
    of_live: defaultdict[str, list[tuple[bool, int, str]]] = defaultdict(list)
    for live_key, saved in conversion.items():
        matches = _matching(rules, [live_key, prefix + live_key])
        for key in {piece.key for piece in saved.pieces}:
            of_live[key] += matches
    of_saved = {key: _matching(rules, [key]) for key in of_live}
    wanted = {key: max(found) for key in of_live if (found := of_saved[key] + of_live[key])}

    # One that matches nothing at all stays, for the engine to refuse.
    only_live = {rule for found in of_live.values() for _, _, rule in found}
    only_live -= {rule for found in of_saved.values() for _, _, rule in found}
    result = {rule: dtype for rule, dtype in rules.items() if rule not in only_live}

    # The engine tries each rule on each key, so keys that differ only in numbers share a rule.
    families = defaultdict(list)
    for key in of_live:
        families[re.sub(r"(?<=\.)\d+(?=\.)", "[0-9]*", _as_pattern(key))].append(key)
    for pattern, family in families.items():
        moved = [k for k in family if k in wanted and wanted[k] != max(of_saved[k], default=None)]
        choices = {wanted.get(k) for k in of_live if fnmatchcase(k, pattern)} if moved else set()
        for key in moved:
            is_exact, _, rule = wanted[key]
            name = key if is_exact else pattern if len(choices) == 1 else _as_pattern(key)
            result[name] = rules[rule]
    for key, (_, _, rule) in wanted.items():
        if result[max(_matching(result, [key]))[2]] != rules[rule]:
            raise InvalidArgument(f"write '{rule}' in dtype_overrides for keys such as '{key}'")
    return result
