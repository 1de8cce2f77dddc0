"""The audit as assertions, in the style of chex."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from jaxprec import audit
from jaxprec.errors import InputError

__all__ = ["assert_audits_clean", "assert_close_to_fp32", "assert_survives_mxfp8"]


def assert_audits_clean(
    fn: Callable, *args: Any, steps: int = 1, waive: Mapping[str, str] | None = None
) -> None:
    """Fails if `audit.check` has a finding. Shapes will do for `args`, but then nothing is run."""
    report = audit.check(fn, *args, steps=steps, waive=waive)
    if report.findings:
        raise AssertionError(f"[jaxprec] assert_audits_clean failed:\n{report}")


def assert_close_to_fp32(fn: Callable, *args: Any, rtol: float = 0.02) -> None:
    """Fails if any output is further than `rtol`, in the L2 norm, from the program's in FP32.

    An output that holds a NaN fails, even if the FP32 run has the same.
    """
    if not 0 <= rtol < math.inf:
        raise InputError(f"rtol must be finite, and 0 or more, not {rtol}.")
    report = audit.check(fn, *args)
    if not report.errors:
        raise InputError("assert_close_to_fp32 needs real arrays, and a function with a result.")
    if max(report.errors.values()) > rtol:
        raise AssertionError(f"[jaxprec] assert_close_to_fp32 failed at rtol={rtol}:\n{report}")
    if report.left_narrow:
        raise InputError(
            f"assert_close_to_fp32 has no verdict: {' and '.join(report.left_narrow)} cannot be "
            "run in FP32. Pass a function with plain JAX in its place."
        )


def assert_survives_mxfp8(model: Callable, *args: Any, decibels: float = 22.5) -> None:
    """Fails if MXFP8 would leave any dense layer with a lower signal-to-noise ratio.

    So does a model whose output holds a NaN as it is.
    """
    report = audit.check(model, *args, matmul="mxfp8")
    if not report.layer_decibels:
        raise InputError("assert_survives_mxfp8 needs real arrays, and a model with dense layers.")
    is_sound = all(map(math.isfinite, report.errors.values()))
    if not (is_sound and min(report.layer_decibels.values()) >= decibels):
        raise AssertionError(f"[jaxprec] assert_survives_mxfp8 failed at {decibels} dB:\n{report}")
