"""Precision bugs from public reports, each with a sound twin. `case.py` explains them."""

from audit.cases import cancellation, coordinates, fp8, ranges, sums, updates
from audit.cases.case import Case

THEMES = cancellation, coordinates, fp8, ranges, sums, updates
CASES = [case for theme in THEMES for case in vars(theme).values() if isinstance(case, Case)]
