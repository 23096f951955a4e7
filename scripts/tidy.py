"""tidy.py BUILD FILE...: runs clang-tidy on the sources, and exits with 1 if it finds anything.

Nearly all of clang-tidy's time goes into the headers that a source includes. So sources with the
same flags are first checked joined into one file, and only those with findings then by themselves.
"""

import bisect
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TIDY = ["clang-tidy-22", "--quiet", f"--config-file={Path(__file__).parent.parent / '.clang-tidy'}"]
MOST_JOINED = 16


def flags_by_source(build: Path) -> dict[Path, tuple[str, ...]]:
    flags = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        flags[Path(entry["file"])] = tuple(words[1 : words.index("-o")])
    return flags


def text_to_join(source: Path, number: int) -> str:
    """Tests of different programs use the same names, so each gets a namespace of its own."""
    text = source.read_text()
    if not source.name.endswith("_test.cpp"):
        return text
    return re.sub(r"^(namespace shardwire[:\w]*) \{", rf"\1::joined_{number} {{", text, flags=re.M)


def sources_to_check_singly(sources: list[Path], flags: tuple[str, ...]) -> list[Path]:
    first_lines = []
    text = ""
    for source in sources:
        first_lines.append(text.count("\n") + 1)
        text += text_to_join(source, len(first_lines))
    with tempfile.NamedTemporaryFile("w", suffix=sources[0].suffix) as joined:
        joined.write(text)
        joined.flush()
        # clang-format removes an include that one source repeats.
        command = [*TIDY, "--checks=-readability-duplicate-include", joined.name, "--", *flags]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        return []
    places = re.findall(r"^(\S+):(\d+):\d+: error: ", result.stdout, re.MULTILINE)
    in_headers = any(path != joined.name for path, _ in places)
    # After a compiler error, such as two sources using one name, the checks are incomplete.
    if not places or in_headers or "clang-diagnostic-error" in result.stdout:
        reason = "".join(re.findall(r"error: .*", result.stdout)[:1])
        print(f"{len(sources)} sources from {sources[0]} are checked singly: {reason}", flush=True)
        return sources
    return sorted({sources[bisect.bisect(first_lines, int(line)) - 1] for _, line in places})


def flags_for(source: Path, known: dict[Path, tuple[str, ...]]) -> tuple[str, ...]:
    """A source that this build leaves out gets the flags of its nearest neighbour."""
    nearest = max(known, key=lambda other: len(os.path.commonpath([source, other])))
    return known[nearest]


def passes(source: Path, flags: tuple[str, ...]) -> bool:
    command = [*TIDY, str(source), "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    known = flags_by_source(Path(sys.argv[1]))
    sources = sorted(Path(name).resolve() for name in sys.argv[2:])
    flags = {source: known.get(source) or flags_for(source, known) for source in sources}
    alone: list[Path] = []
    alike: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for source in sources:
        (alike[flags[source]] if source in known else alone).append(source)
    batches = []
    for same_flags, group in alike.items():
        for start in range(0, len(group), MOST_JOINED):
            batch = group[start : start + MOST_JOINED]
            if len(batch) == 1:
                alone += batch
            else:
                batches.append((batch, same_flags))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for singly in pool.map(lambda batch: sources_to_check_singly(*batch), batches):
            alone += singly
        results = list(pool.map(lambda source: passes(source, flags[source]), alone))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
