"""The picture of a run's numerics: for each measure, layers against steps."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxprec.train.numerics.report import NON_FINITE, WORSE_WHEN_LOW, by_measure, worst

_TITLES = {
    "activation_rms": "activations, root mean square",
    "grad_norm": "gradient norm",
    "update_norm": "update norm",
    "weight_max": "largest weight",
    "smallest_param": "smallest parameter, by its largest element",
    "attention_logit": "largest attention logit",
    "flushed": "flushed to zero, worst operand",
    "saturated": "saturated, worst operand",
    "snr_db": "signal to noise in dB, worst operand",
}
_LINEAR = {"attention_logit": 50, "flushed": 0.1, "saturated": 0.1, "snr_db": 40}
"""Each scale reaches at least this far, so that a healthy run stays dark."""
_MOST_COLUMNS, _MOST_LABELS = 300, 40
_Step = tuple[int, dict[str, dict[str, float]]]


def numerics_figure(records: Sequence[dict], title: str) -> Any:
    """None if no record has numerics. Bright is bad, in every panel."""
    every = [(record["step"], by_measure(record)) for record in records]
    if not (steps := [(step, own) for step, own in every if "weight_max" in own]):
        return None
    from matplotlib.figure import Figure

    # Activations come first, in the order of the forward pass.
    named = (own.get(x, {}) for x in ("activation_rms", "weight_max") for _, own in steps)
    layers = list({layer: None for values in named for layer in values})
    measures = [measure for measure in _TITLES if any(measure in own for _, own in steps)]
    down, height = -(-len(measures) // 3), 2.4 + 0.11 * min(len(layers), _MOST_LABELS)
    figure = Figure(figsize=(14, height * down + 0.4), dpi=90, layout="constrained")
    figure.suptitle(f"{title}: bright is worse, red is not finite", parse_math=False)
    for at, measure in enumerate(measures):
        axes = figure.add_subplot(down, 3, at + 1, xlabel="step")
        _draw(axes, measure, steps, layers)
        rows = range(0, len(layers), -(-len(layers) // _MOST_LABELS))
        axes.set_yticks(rows, [layers[row] for row in rows], fontsize=8, parse_math=False)
    for _, own in every:
        for where, step in own.get(NON_FINITE, {}).items():
            if (row := _row_of(where, layers)) is not None:
                figure.axes[0].plot(step, row, "X", color="red", markeredgecolor="white")
    return figure


def _row_of(where: str, layers: list[str]) -> int | None:
    parts = where.split("/")
    names = ("/".join(parts[:end]) for end in range(len(parts), 0, -1))
    return next((layers.index(name) for name in names if name in layers), None)


def _draw(axes: Any, measure: str, steps: list[_Step], layers: list[str]) -> None:
    from matplotlib import colors, ticker

    sign = -1 if measure in WORSE_WHEN_LOW else 1
    names = {where: None for _, own in steps for where in own.get(measure, {})}
    rows = {where: _row_of(where, layers) for where in names}
    # A cell is the worst of its steps and operands. NaN is the worst of all, and -inf is no value.
    per_column = -(-len(steps) // _MOST_COLUMNS)
    cells = np.full((len(layers), -(-len(steps) // per_column)), -np.inf)
    peaks: dict[str, tuple[float, int]] = {}
    for at, (step, own) in enumerate(steps):
        for where, value in own.get(measure, {}).items():
            if (row := rows[where]) is not None:
                cell = row, at // per_column
                cells[cell] = np.maximum(cells[cell], sign * value)
                if math.isfinite(value):
                    peaks[where] = max((sign * value, -step), peaks.get(where, (-math.inf, 0)))
    values = np.ma.masked_invalid(sign * cells)
    positive = sign * cells[np.isfinite(cells) & (sign * cells > 0)]
    if measure in _LINEAR or not positive.size:
        scale: Any = colors.Normalize(0, positive.max(initial=_LINEAR.get(measure, 1)))
    else:
        bright = np.median(positive) * 100.0**sign
        scale = colors.LogNorm(positive.min(initial=bright), positive.max(initial=bright))
        values = values.clip(scale.vmin)
    ends = [step for step, _ in steps[per_column - 1 : -1 : per_column]] + [steps[-1][0]]
    first = max(2 * ends[0] - ends[1], 0) if len(ends) > 1 else ends[0] - 1
    edges = np.array([first, *ends]) + 0.5, np.arange(len(layers) + 1) - 0.5
    mesh = axes.pcolormesh(*edges, values, norm=scale, cmap="viridis_r" if sign < 0 else "viridis")
    is_nan = np.ma.masked_equal(np.isnan(cells).astype(float), 0)
    axes.pcolormesh(*edges, is_nan, cmap=colors.ListedColormap(["red"]))
    share = ticker.PercentFormatter(1) if measure in ("flushed", "saturated") else None
    axes.figure.colorbar(mesh, ax=axes, format=share)
    axes.invert_yaxis()
    axes.set_facecolor("0.92")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    heading = _TITLES[measure]
    if peaks:
        where = worst(measure, {where: sign * peak for where, (peak, _) in peaks.items()})
        value, step = sign * peaks[where][0], -peaks[where][1]
        heading += f"\n{value:.1%}" if share else f"\n{value:.3g}"
        heading += f" in {where}, step {step}"
        axes.plot(step, rows[where], "o", color="white", markeredgecolor="black", clip_on=False)
    axes.set_title(heading, fontsize=10, parse_math=False)
