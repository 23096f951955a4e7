"""Draws the saved figures. A chart whose measurements are missing is left out."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from compare.rows import Figures

OURS, OTHERS = "#1667b1", "#a3a9b0"
CASE_TITLES = {"contiguous": "contiguous", "moe": "384-byte runs"}


def _bars(axes: Axes, title: str, values: Mapping[str, float], unit: str) -> None:
    colours = [OURS if name.startswith("shardwire") else OTHERS for name in values]
    bars = axes.barh(list(values), list(values.values()), color=colours, height=0.7)
    axes.bar_label(bars, [f"{value:.3g} {unit}" for value in values.values()], padding=4)
    axes.set_title(title, loc="left", fontweight="bold", fontsize=10)
    axes.invert_yaxis()
    axes.margins(x=0.3)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _grid(panels: Mapping[str, Mapping[str, Mapping[str, float]]]) -> Figure:
    """A row for each transport and a column for each case, with one scale to a row."""
    heights = [max(map(len, row.values())) + 1 for row in panels.values()]
    figure = Figure(figsize=(10, 0.34 * sum(heights)), layout="constrained")
    grid: Any = figure.subplots(len(panels), 2, sharex="row", squeeze=False, height_ratios=heights)
    for (transport, cases), row in zip(panels.items(), grid, strict=True):
        for (case, rates), axes in zip(cases.items(), row, strict=True):
            _bars(axes, f"{transport}, {CASE_TITLES[case]}", rates, "GB/s")
    return figure


def _fastest_first(rates: Mapping[str, float]) -> dict[str, float]:
    return dict(sorted(rates.items(), key=lambda item: -item[1]))


def _peers(shared_memory: Figures, tcp: Figures) -> Figure:
    return _grid(
        {
            transport: {
                case: _fastest_first({name: one["gb_per_s"] for name, one in engines.items()})
                for case, engines in figures["cases"].items()
            }
            for transport, figures in (("Shared memory", shared_memory), ("TCP", tcp))
        }
    )


def _many_trainers(figures: Figures) -> Figure:
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    for (transport, race), axes in zip(figures["races"].items(), figure.subplots(2), strict=True):
        rates = {name: one["gb_per_s"] for name, one in race["cases"]["moe"].items()}
        title = f"{figures['sources']} trainers, {transport}, {figures['run_bytes']}-byte runs"
        _bars(axes, title, _fastest_first(rates), "GB/s")
    return figure


def _ceilings(local: Figures, caller: Figures, tcp: Figures) -> Figure:
    panels = {
        transport: {
            case: {"shardwire": figures[case]["gb_per_s"], **figures[case]["ceilings"]}
            for case in CASE_TITLES
        }
        for transport, figures in (
            ("Volume memory", local),
            ("Caller's memory", caller),
            ("TCP", tcp),
        )
    }
    panels["TCP"]["contiguous"]["iperf3"] = tcp["iperf3"]["gb_per_s"]
    return _grid(panels)


def _runs(runs: Figures) -> Figure:
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    lengths = [line["shape"][1] // 2 for line in runs.values()]
    for field, label, colour in (
        ("ceiling_gb_per_s", "the best plain loop", OTHERS),
        ("gb_per_s", "shardwire", OURS),
    ):
        axes.plot(lengths, [line[field] for line in runs.values()], "o-", color=colour, label=label)
    axes.set_title("Volume memory, every other run", loc="left", fontweight="bold", fontsize=10)
    axes.set(xscale="log", xlabel="bytes in a run", ylabel="GB/s", ylim=(0, None))
    axes.set_xticks(lengths, [name.removeprefix("runs ") for name in runs])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def _sync(sync: Figures) -> Figure:
    figure = Figure(figsize=(7, 1.5), layout="constrained")
    times = {engine: one["seconds"] * 1e3 for engine, one in sync["engines"].items()}
    times["gather and broadcast, gloo"] = times.pop("gloo")
    title = f"A {sync['model_bytes'] / 1e6:.0f} MB model from 2 ranks to 2; shorter is better"
    _bars(figure.subplots(), title, times, "ms")
    return figure


CHARTS: dict[str, tuple[Callable[..., Figure], tuple[str, ...]]] = {
    "peers": (_peers, ("peers-shm", "peers-tcp")),
    "many-trainers": (_many_trainers, ("many-trainers",)),
    "ceilings": (_ceilings, ("local", "caller", "tcp")),
    "runs": (_runs, ("runs",)),
    "sync": (_sync, ("sync",)),
}


def draw(figures: Mapping[str, Figures], folder: Path) -> None:
    for name, (chart, needed) in CHARTS.items():
        if all(one in figures for one in needed):
            figure = chart(*(figures[one] for one in needed))
            figure.savefig(folder / f"{name}.png", dpi=130, metadata={"Software": None})
