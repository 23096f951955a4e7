import argparse
import json
import os
import platform
import re
import secrets
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from compare.rows import Figures
from compare.targets import MEASUREMENTS
from compare.workers import WorkerFailed

ROOT = Path(__file__).parents[2]
PEER_PACKAGES = ("nixl-cu13", "mooncake-transfer-engine-non-cuda", "torch")
LINE = "{:<13} {:<50} {:>19} {:>8} {:>8}  {}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./dev compare [--no-build]",
        description="Measures shardwire against its targets, saves the figures, and draws them.",
    )
    names = ", ".join(MEASUREMENTS)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{names} (default: all)")
    parser.add_argument(
        "--output",
        type=Path,
        default=ROOT / "docs" / "figures",
        metavar="FOLDER",
        help="for a JSON file of each measurement, and the charts (default: docs/figures)",
    )
    parser.add_argument("--saved", action="store_true", help="show saved figures; measure nothing")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in MEASUREMENTS:
            parser.error(f"there is no measurement '{name}'; use {names}")
    return arguments


def require_only_loopback() -> None:
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    if [link["ifname"] for link in links if link] != ["lo"]:
        sys.exit("The peers listen on every interface, so run this through ./dev compare.")


def describe_machine() -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": model[1] if model else platform.machine(),
        "processors": len(os.sched_getaffinity(0)),
        "packages": {name: version(name) for name in PEER_PACKAGES},
    }


def print_rows(name: str, figures: Figures) -> None:
    for row in MEASUREMENTS[name].rows(figures):
        both = ratio = "-"
        if row.ratio is not None:
            both, ratio = f"{row.measured:.3g} / {row.against:.3g} {row.unit}", f"{row.ratio:.2f}x"
        target = f"{row.relation} {row.target:g}x" if row.relation else ""
        print(LINE.format(name, row.title, both.strip(), ratio, target, row.verdict).rstrip())
    for peer, reason in figures.get("not_run", {}).items():
        print(f"{name:<13} {peer} did not run: {reason}")
    sys.stdout.flush()


def measure(name: str, path: Path) -> bool:
    try:
        figures = MEASUREMENTS[name].measure()
    except (WorkerFailed, subprocess.CalledProcessError) as failure:
        print(f"{name:<13} FAILED: {failure}", flush=True)
        return False
    path.write_text(
        json.dumps({"machine": describe_machine(), "figures": figures}, indent=1) + "\n"
    )
    return True


def main() -> int:
    """A missed target is a result. Only a measurement that fails is a failure."""
    arguments = parse_arguments()
    if not arguments.saved:
        require_only_loopback()
    os.environ["SHARDWIRE_TOKEN"] = secrets.token_hex()
    arguments.output.mkdir(parents=True, exist_ok=True)
    paths = {name: arguments.output / f"{name}.json" for name in MEASUREMENTS}

    def saved(name: str) -> Any:
        return json.loads(paths[name].read_text())["figures"]

    print(LINE.format("name", "ratio of", "figures", "ratio", "target", "").rstrip(), flush=True)
    status = 0
    # Workers are killed and cannot clean up, so their temporary files all go into this folder.
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        for name in arguments.names or MEASUREMENTS:
            if not arguments.saved and not measure(name, paths[name]):
                status = 1
            elif paths[name].exists():
                print_rows(name, saved(name))
    tempfile.tempdir = None

    from compare import charts

    charts.draw({name: saved(name) for name in paths if paths[name].exists()}, arguments.output)
    return status


if __name__ == "__main__":
    sys.exit(main())
