"""One workload's results as a picture: throughput, and returns over time."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter


def plot(title: str, rate: str, results: dict[str, dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    figure.suptitle(title)
    bars, curves = figure.subplots(1, 2)
    finished = sorted((name for name in results if rate in results[name]), key=lambda name: results[name][rate])
    for index, name in enumerate(finished):
        bars.bar_label(bars.barh(name, results[name][rate], color=f"C{index}"), fmt="{:,.0f}", padding=3)
        for key, points in results[name].get("curves", {}).items():
            if points:
                style = "o" if key == "eval/return" else "-"
                curves.plot(*zip(*points, strict=True), style, color=f"C{index}", label=f"{name}, {key}")
    bars.set(xlabel=rate.replace("_", " "), xmargin=0.2)
    bars.xaxis.set_major_formatter(EngFormatter(sep=""))
    curves.set(xlabel="seconds from the command", ylabel="return", xlim=(0, None), visible=bool(curves.lines))
    if curves.lines:
        curves.legend(loc="upper left", fontsize="x-small")
    return figure
