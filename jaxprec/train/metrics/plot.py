"""The picture of a run's losses."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxprec.runs.run_folder import PLOT, replace_file
from jaxprec.stderr import is_first_process
from jaxprec.train.metrics.trackers import read_records

_CURVES: dict[str, dict[str, Any]] = {
    "loss": {"label": "training", "linewidth": 1, "color": "tab:blue"},
    "eval_loss": {"label": "held-out", "marker": "o", "markersize": 4, "color": "tab:orange"},
}


def save_plot(folder: Path) -> Path:
    if is_first_process():
        image = io.BytesIO()
        loss_figure(read_records(folder), folder.name).savefig(image, format="png")
        replace_file(folder / PLOT, image.getvalue())
    return folder / PLOT


def loss_figure(records: Sequence[dict], title: str) -> Any:
    """A loss that was not finite leaves a gap."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 4.5), dpi=120)
    axes = figure.add_axes((0.1, 0.12, 0.87, 0.8), xlabel="step", ylabel="loss")
    for name, style in _CURVES.items():
        if points := [(record["step"], record[name]) for record in records if name in record]:
            steps, losses = np.array(points, float).T
            lone: dict[str, Any] = {"marker": "."} if len(points) == 1 else {}
            axes.plot(steps, losses, **lone | style)
    if axes.lines:
        axes.legend(loc="upper right")
        losses = np.concatenate([line.get_ydata() for line in axes.lines])
        losses = losses[np.isfinite(losses)]
        if losses.size and 0 < 10 * losses.min() < losses.max():
            axes.set_yscale("log")
    axes.set_title(title, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.3)
    return figure
