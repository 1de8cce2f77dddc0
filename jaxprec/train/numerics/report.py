"""A record's numerics, by measure, and the line that points at their extremes."""

import collections
import math
from collections.abc import Mapping

NON_FINITE, SPIKE = "non_finite", "spike"
"""Their value is the first step since the last record that was skipped for that place."""
LAYER_MEASURES = (
    *("activation_rms", "grad_norm", "update_norm"),
    *("weight_max", "smallest_param", "attention_logit"),
)
OPERAND_MEASURES = ("flushed", "saturated", "snr_db")
WORSE_WHEN_LOW = ("smallest_param", "snr_db")


def by_measure(record: Mapping[str, float | None]) -> dict[str, dict[str, float]]:
    """Each measure's values, by layer or by operand. One that was not finite is NaN."""
    measures: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for key, value in record.items():
        measure, _, where = key.partition("/")
        if where and measure in (*LAYER_MEASURES, *OPERAND_MEASURES, NON_FINITE):
            measures[measure][where] = math.nan if value is None else value
    return dict(measures)


def extremes(record: Mapping[str, float]) -> str:
    """Empty if the record has no numerics."""
    measures, parts = by_measure(record), []
    for measure in (*LAYER_MEASURES, "flushed", "snr_db"):
        if values := {x: v for x, v in measures.get(measure, {}).items() if math.isfinite(v)}:
            where = worst(measure, values)
            figure = f"{values[where]:.1%}" if measure == "flushed" else f"{values[where]:.3g}"
            parts.append(f"{measure} {figure} in {where}")
    return ", ".join(parts)


def worst(measure: str, values: Mapping[str, float]) -> str:
    if measure == "activation_rms":
        # The residual stream carries a large activation on, so it is named where it first appears.
        least = max(values.values()) / 2
        return next(where for where, value in values.items() if value >= least)
    return (min if measure in WORSE_WHEN_LOW else max)(values, key=values.__getitem__)
