"""Exits with 1 if a folder includes from one that comes after it in CMakeLists.txt."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCES = {".cpp", ".hpp", ".cu", ".c", ".h"}


def folders_in_order() -> list[str]:
    built = re.findall(r"set\(SHARDWIRE_FOLDERS ([^)]+)\)", (ROOT / "CMakeLists.txt").read_text())
    return ["include", *built[0].split(), "python"]


def forbidden_includes(folder: str, allowed: set[str]) -> Iterator[str]:
    for source in sorted((ROOT / folder).rglob("*")):
        if source.suffix not in SOURCES:
            continue
        for number, line in enumerate(source.read_text().splitlines(), 1):
            header = re.match(r'\s*#\s*include\s*"([^"]+)"', line)
            if header and (header[1].split("/")[0] not in allowed or ".." in header[1]):
                yield f"{source.relative_to(ROOT)}:{number}: {folder}/ may not use {header[1]}"


def main() -> int:
    # The public headers are included as "shardwire/...".
    allowed = {"shardwire"}
    findings: list[str] = []
    for folder in folders_in_order():
        allowed.add(folder)
        findings += forbidden_includes(folder, allowed)
    for finding in findings:
        print(finding)
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
