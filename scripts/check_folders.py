"""Holds the sources to the table of folders in docs/architecture.md, or exits with 1."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCES = {".cpp", ".hpp", ".cu", ".c", ".h"}
MOST_FILES = 26


def folders_in_order() -> list[Path]:
    page = (ROOT / "docs/architecture.md").read_text()
    return [ROOT / name for name in re.findall(r"^\| `([\w/]+)/` \|", page, re.MULTILINE)]


def findings_in(folder: Path, allowed: list[Path]) -> Iterator[str]:
    files = [path for path in sorted(folder.iterdir()) if path.is_file()]
    if len(files) > MOST_FILES:
        yield f"{folder}: {len(files)} files; split it by job"
    for source in (path for path in files if path.suffix in SOURCES):
        for number, line in enumerate(source.read_text().splitlines(), 1):
            # The public headers are included as "shardwire/...", and every folder may use them.
            header = re.match(r'\s*#\s*include\s*"(?!shardwire/)([^"]+)"', line)
            if header and folder_of(header[1]) not in allowed:
                yield f"{source}:{number}: this folder may not use {header[1]}"


def folder_of(header: str) -> Path:
    """A generated header belongs with its schema."""
    path = ROOT / header
    if path.name.endswith("_generated.h"):
        path = next(path.parent.rglob(path.name.replace("_generated.h", ".fbs")))
    return path.parent


def main() -> int:
    folders = folders_in_order()
    findings = [
        finding
        for position, folder in enumerate(folders, 1)
        for finding in findings_in(folder, folders[:position])
    ]
    built = re.findall(r"set\(SHARDWIRE_FOLDERS ([^)]+)\)", (ROOT / "CMakeLists.txt").read_text())
    tops = [ROOT / name for name in [*built[0].split(), "python"]]
    used = {path.parent for top in tops for path in top.rglob("*") if path.suffix in SOURCES}
    findings += [f"{folder}: not in the table" for folder in sorted(used - set(folders))]
    for finding in findings:
        print(finding)
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
