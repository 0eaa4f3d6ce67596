"""One workload's results as a picture: throughput, and training returns over time."""

from typing import Any

from matplotlib.figure import Figure


def plot(title: str, rate: str, results: dict[str, dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    figure.suptitle(title)
    bars, curves = figure.subplots(1, 2)
    finished = {name: result for name, result in results.items() if rate in result}
    finished = dict(sorted(finished.items(), key=lambda item: -item[1][rate]))
    for index, (name, result) in enumerate(finished.items()):
        bars.bar_label(bars.barh(name, result[rate], color=f"C{index}"), fmt="{:,.0f}", padding=3)
        if result.get("curve"):
            curves.plot(*zip(*result["curve"], strict=True), color=f"C{index}", label=name)
    bars.set(xlabel=rate.replace("_", " "), xmargin=0.2)
    bars.invert_yaxis()
    curves.set(xlabel="seconds from the command", ylabel="training return", xlim=(0, None), visible=bool(curves.lines))
    if curves.lines:
        curves.legend()
    return figure
