"""Figures that other programs measure: `shardwire bench`, iperf3 and the planning benchmark."""

import json
import os
import subprocess
from statistics import median
from typing import Any

ROUNDS = 3
VOLUMES = 2


def json_lines(*command: str) -> list[dict[str, Any]]:
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, text=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def bench(*flags: str) -> dict[str, dict[str, Any]]:
    return {line["case"]: line for line in json_lines("shardwire", "bench", "--json", *flags)}


def methods() -> dict[str, Any]:
    """Each method from the caller's memory, where the choice among all three is open."""
    flags = ("--memory=caller", "--iterations=5", "--no-ceiling")
    runs: dict[str, dict[str, Any]] = {}
    for length in ("256", "1K", "2K", "4K", "16K"):
        for method in ("auto", "direct", "span", "pack"):
            for case, line in bench(*flags, f"--runs={length}", f"--method={method}").items():
                runs.setdefault(case, {})[method] = line
    return {"runs": runs, **bench(*flags, "--case=contiguous")}


def _iperf3(streams: int) -> float:
    """GB/s. It sends one small buffer over and over, so neither end leaves the cache."""
    address = ("127.0.0.1", "--port", "5201")
    listen = ["iperf3", "--server", "--one-off", "--forceflush", "--bind", *address]
    with subprocess.Popen(listen, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            if not any("listening" in line for line in server.stdout):
                raise subprocess.CalledProcessError(server.wait(), listen)
            send = ["iperf3", "--client", *address, f"--parallel={streams}", "--time=1", "--json"]
            report = json.loads(subprocess.run(send, stdout=subprocess.PIPE, check=True).stdout)
        finally:
            server.kill()
    return float(report["end"]["sum_received"]["bits_per_second"]) / 8e9


def tcp() -> dict[str, Any]:
    streams = VOLUMES * min(4, len(os.sched_getaffinity(0)))
    rounds: list[dict[str, Any]] = [
        {"iperf3": _iperf3(streams), **bench("--transport=tcp", "--iterations=5")}
        for _ in range(ROUNDS)
    ]
    figures: dict[str, Any] = {
        case: sorted((one[case] for one in rounds), key=lambda line: line["gb_per_s"])[ROUNDS // 2]
        for case in ("contiguous", "moe")
    }
    iperf3 = {"streams": streams, "gb_per_s": median(one["iperf3"] for one in rounds)}
    return figures | {"iperf3": iperf3, "rounds": rounds}
