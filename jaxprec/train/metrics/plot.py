"""The picture of a run's losses, and saving it and that of its numerics."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxprec.runs.run_folder import NUMERICS_PLOT, PLOT, replace_file
from jaxprec.stderr import is_first_process
from jaxprec.train.metrics.numerics_plot import numerics_figure
from jaxprec.train.metrics.trackers import read_records

_CURVES: dict[str, dict[str, Any]] = {
    "loss": {"label": "training", "linewidth": 1, "color": "tab:blue"},
    "eval_loss": {"label": "held-out", "marker": "o", "markersize": 4, "color": "tab:orange"},
}


def save_plot(folder: Path) -> Path:
    if is_first_process():
        records = read_records(folder)
        # The losses come last, since a run that lacks their picture is known to be unfinished.
        _save(numerics_figure(records, folder.name), folder / NUMERICS_PLOT)
        _save(loss_figure(records, folder.name), folder / PLOT)
    return folder / PLOT


def save_numerics_plot(folder: Path) -> None:
    if is_first_process():
        _save(numerics_figure(read_records(folder), folder.name), folder / NUMERICS_PLOT)


def _save(figure: Any, path: Path) -> None:
    if figure is not None:
        figure.savefig(image := io.BytesIO(), format="png")
        replace_file(path, image.getvalue())


def loss_figure(records: Sequence[dict], title: str) -> Any:
    """A loss that was not finite leaves a gap."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 4.5), dpi=120)
    axes = figure.add_axes((0.1, 0.12, 0.87, 0.8), xlabel="step", ylabel="loss")
    names = {name: None for record in records for name in record if name.startswith("eval_loss/")}
    sources = {
        name: {"label": name, "linewidth": 1, "linestyle": "--", "color": f"C{2 + at % 8}"}
        for at, name in enumerate(names)
    }
    for name, style in (_CURVES | sources).items():
        if points := [(record["step"], record[name]) for record in records if name in record]:
            steps, losses = np.array(points, float).T
            lone: dict[str, Any] = {"marker": "."} if len(points) == 1 else {}
            axes.plot(steps, losses, **lone | style)
    if axes.lines:
        for label in axes.legend(loc="upper right").get_texts():
            label.set(text=label.get_text().removeprefix("eval_loss/"), parse_math=False)
        losses = np.concatenate([line.get_ydata() for line in axes.lines])
        losses = losses[np.isfinite(losses)]
        if losses.size and 0 < 10 * losses.min() < losses.max():
            axes.set_yscale("log")
    axes.set_title(title, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.3)
    return figure
