"""What is measured, and the targets that the figures are held to."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from compare import latency, many_trainers, programs
from compare.rows import MEMORIES, Figures, Row


def _against_ceiling(line: Figures, target: float | None) -> Row:
    title = f"{line['case']} / {line['ceiling']}"
    rates = line["gb_per_s"], line["ceiling_gb_per_s"]
    return Row(title, *rates, "GB/s", ">=" if target else None, target or 1)


def _moe_against_contiguous(figures: Figures, target: float) -> Row:
    rates = figures["moe"]["gb_per_s"], figures["contiguous"]["gb_per_s"]
    return Row("moe / our contiguous", *rates, "GB/s", ">=", target)


def _local_rows(figures: Figures) -> Iterator[Row]:
    yield _against_ceiling(figures["contiguous"], 0.9)
    yield _against_ceiling(figures["moe"], 0.95)
    yield _moe_against_contiguous(figures, 0.5)


def _caller_rows(figures: Figures) -> Iterator[Row]:
    yield _against_ceiling(figures["contiguous"], 0.9)
    moe, way = figures["moe"], "process_vm_readv of rows"
    yield Row(f"moe / {way}", moe["gb_per_s"], moe["ceilings"].get(way), "GB/s", ">=", 3)
    if moe["ceiling"] != way:
        yield _against_ceiling(moe, None)


def _tcp_rows(figures: Figures) -> Iterator[Row]:
    contiguous, moe, iperf3 = figures["contiguous"], figures["moe"], figures["iperf3"]
    title = f"contiguous / iperf3 with {iperf3['streams']} streams"
    yield Row(title, contiguous["gb_per_s"], iperf3["gb_per_s"], "GB/s", ">=", 0.9)
    yield _against_ceiling(contiguous, None)
    yield _moe_against_contiguous(figures, 0.85)
    sizes = moe["wire_bytes"] / 2**20, moe["useful_bytes"] / 2**20
    yield Row("moe wire bytes / useful bytes", *sizes, "MiB", "<=", 1.05)


def _peer_rows(peers: tuple[str, ...], figures: Figures) -> Iterator[Row]:
    for case, relation, target in (("contiguous", ">", 1), ("moe", ">=", 3)):
        rates = {engine: one["gb_per_s"] for engine, one in figures["cases"][case].items()}
        for peer in peers:
            for memory in MEMORIES:
                pair = rates.get(f"shardwire, {memory}"), rates.get(peer)
                held_to = None if peer == "gloo" else relation
                yield Row(f"{case}, {memory} / {peer}", *pair, "GB/s", held_to, target)


def _shared_memory_rows(figures: Figures) -> Iterator[Row]:
    yield from _peer_rows(("NIXL",), figures)
    for case, target in (("contiguous", 1.1), ("moe", 2)):
        rates = {engine: one["gb_per_s"] for engine, one in figures["cases"][case].items()}
        pair = rates.get("shardwire, caller's memory"), rates.get("NIXL")
        yield Row(f"{case}, caller's memory / NIXL", *pair, "GB/s", ">=", target)
    # No engine can be further ahead of NIXL than a plain copy of the same bytes is.
    plain = {name: line["ceiling_gb_per_s"] for name, line in figures["limits"].items()}
    twice = 1 / (1 / plain["moe"] + 1 / plain["contiguous"])
    for case, way, rate in (
        ("contiguous", "process_vm_readv", plain["process_vm_readv"]),
        ("moe", "the best plain loop", plain["moe"]),
        ("moe", "that loop and then a copy", twice),
    ):
        nixl = figures["cases"][case].get("NIXL", {}).get("gb_per_s")
        yield Row(f"{case}, {way} / NIXL", rate, nixl, "GB/s")


def _method_rows(figures: Figures) -> Iterator[Row]:
    for case, lines in figures["runs"].items():
        rates = {method: line["gb_per_s"] for method, line in lines.items()}
        automatic = rates.pop("auto")
        best = max(rates, key=lambda method: rates[method])
        yield Row(
            f"{case}, auto ({lines['auto']['method']}) / {best}", automatic, rates[best], "GB/s"
        )
    # The cost model's constants come from these: the cost per run, and per staged byte.
    for case, method in (("runs 256", "direct"), ("runs 16K", "pack")):
        pair = figures["contiguous"]["gb_per_s"], figures["runs"][case][method]["gb_per_s"]
        yield Row(f"contiguous / {case}, {method}", *pair, "GB/s")


def _sync_rows(figures: Figures) -> Iterator[Row]:
    times = {engine: one["seconds"] * 1e3 for engine, one in figures["engines"].items()}
    for memory in MEMORIES:
        pair = times["gloo"], times[f"shardwire, {memory}"]
        yield Row(f"gather and broadcast / ours, {memory}", *pair, "ms", ">=", 12)


def _planning_rows(figures: Figures) -> Iterator[Row]:
    whole, tenth, taller = figures["whole"], figures["tenth"], figures["taller"]
    title = f"time for {whole['tensors']:,} tensors / for {tenth['tensors']:,}"
    yield Row(title, whole["plan_seconds"] * 1e3, tenth["plan_seconds"] * 1e3, "ms", "<=", 12)
    # The heap is counted in the allocator's chunks, whose sizes vary a little from run to run.
    sizes = taller["plan_bytes"] / 2**20, tenth["plan_bytes"] / 2**20
    yield Row("memory with 10x the rows / without", *sizes, "MiB", "<=", 1.01)


def _replay_rows(figures: Figures) -> Iterator[Row]:
    many, few = figures["many"], figures["few"]
    title = f"messages for {many['tensors']:,} tensors / for {few['tensors']:,}"
    yield Row(title, many["messages"], few["messages"], "", "=", 1)


def _scale_rows(figures: Figures) -> Iterator[Row]:
    for name, case in figures["trainers"].items():
        few, many = case["few"], case["many"]
        for pull, target in (("first", 3), ("later", 2)):
            times = many[pull]["seconds"] * 1e3, few[pull]["seconds"] * 1e3
            yield Row(f"{name}: {pull} pull, 64 trainers / 4", *times, "ms", "<=", target)
        own = (many["heap_bytes"] + many["staging_bytes"]) / 2**20
        yield Row(f"{name}: worker's memory", own, 128, "MiB", "<=")
        each = many["first"]["control_bytes"] / many["shards"]
        yield Row(f"{name}: control bytes a shard", each, 16, "B", "<=")
        sent = many["later"]["registry_bytes"], few["later"]["registry_bytes"]
        yield Row(f"{name}: registry bytes, 64 / 4", *sent, "B", "<=", 2)
    few, many = figures["run-size"]["few"], figures["run-size"]["many"]
    for step, what in (("plan", "planning"), ("listed", "with all copies listed")):
        times = many[f"{step}_seconds"] * 1e3, few[f"{step}_seconds"] * 1e3
        yield Row(f"{what}, 1,024 trainers / 103", *times, "ms", "<=", 10)
        yield Row(f"{what}, memory for 1,024", many[f"{step}_bytes"] / 2**20, 1024, "MiB", "<=")
    few, many = figures["parts"]["few"], figures["parts"]["many"]
    for field, scale, unit in (("seconds", 1e3, "ms"), ("bytes", 2**-20, "MiB")):
        yield Row(
            "10,000 Parts of a key / 1,000", many[field] * scale, few[field] * scale, unit, "<=", 15
        )


# These import torch and the other engines only when they run.


def _race_over_tcp() -> Figures:
    from compare import race, with_gloo, with_mooncake, with_nixl, with_shardwire

    peers = with_nixl.entries("tcp") + with_mooncake.entries() + with_gloo.entries()
    return race.race(with_shardwire.entries("tcp") + peers)


def _race_over_shared_memory() -> Figures:
    from compare import race, with_nixl, with_shardwire

    figures = race.race(with_shardwire.entries("local") + with_nixl.entries("shm"))
    callers = programs.bench("--case=contiguous", "--memory=caller")["contiguous"]
    figures["limits"] = programs.bench() | {"process_vm_readv": callers}
    figures["not_run"]["Mooncake"] = "its wheel's default engine has no shared-memory transport"
    figures["not_run"]["gloo"] = "it has no shared-memory transport for sends"
    return figures


def _race_posts(transport: str) -> Figures:
    from compare import latency_engines

    figures = latency.race(latency_engines.entries(transport))
    figures["bench"] = programs.json_lines(
        "shardwire", "bench", "--latency", "--json", f"--transport={transport}"
    )
    return figures


def _sync_model() -> Figures:
    from compare import model_sync

    return model_sync.measure()


def _run_planning_benchmark(*words: str) -> Figures:
    return programs.json_lines("planning_benchmark", *words)[0]


def _measure_scale() -> Figures:
    # A worker reads 128 bytes for each column: 18,432 tensors of 8 KiB, or of 64 KiB.
    cases = {
        f"{transport}, {memory}, {columns // 8} KiB": (transport, memory, str(columns))
        for transport in ("local", "tcp")
        for memory in ("caller", "copy")
        for columns in (64, 512)
    }
    trainers = {name: _run_planning_benchmark("trainers", *words) for name, words in cases.items()}
    return {"trainers": trainers} | {
        part: _run_planning_benchmark(part) for part in ("run-size", "parts")
    }


@dataclass(frozen=True)
class Measurement:
    measure: Callable[[], Figures]
    rows: Callable[[Figures], Iterator[Row]]


MEASUREMENTS = {
    "local": Measurement(partial(programs.bench, "--iterations=20"), _local_rows),
    "caller": Measurement(partial(programs.bench, "--memory=caller"), _caller_rows),
    "tcp": Measurement(programs.tcp, _tcp_rows),
    "runs": Measurement(
        partial(programs.bench, "--runs=64,128,256,1K,4K,16K,64K", "--iterations=5"),
        lambda figures: (_against_ceiling(line, None) for line in figures.values()),
    ),
    "methods": Measurement(programs.methods, _method_rows),
    "peers-tcp": Measurement(_race_over_tcp, partial(_peer_rows, ("NIXL", "Mooncake", "gloo"))),
    "peers-shm": Measurement(_race_over_shared_memory, _shared_memory_rows),
    "latency-tcp": Measurement(
        partial(_race_posts, "tcp"), partial(latency.rows, ("NIXL", "Mooncake"))
    ),
    "latency-shm": Measurement(partial(_race_posts, "local"), partial(latency.rows, ("NIXL",))),
    "many-trainers": Measurement(many_trainers.measure, many_trainers.rows),
    "sync": Measurement(_sync_model, _sync_rows),
    "planning": Measurement(partial(_run_planning_benchmark, "planning"), _planning_rows),
    "scale": Measurement(_measure_scale, _scale_rows),
    "replay": Measurement(partial(_run_planning_benchmark, "replay"), _replay_rows),
}
