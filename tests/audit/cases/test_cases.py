"""That each reported bug does harm and its twin none, and how many of them the audit finds."""

import pytest
from audit.cases import CASES

from jaxprec import audit

# The twins in FP8 keep that format's own noise: 3% in E4M3, and 5% in E5M2.
LEAST_HARM, MOST_NOISE = 0.14, 0.05


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_beside_fp64_the_bug_is_wrong_and_its_twin_is_right(case):
    pair = case.make()
    assert pair.error(pair.bug) > LEAST_HARM
    assert pair.error(pair.twin) < MOST_NOISE


def test_each_case_has_a_report_of_its_own_and_a_marked_line():
    assert len({case.report for case in CASES}) == len(CASES) >= 40
    assert all(case.born for case in CASES)


def test_the_audit_finds_the_bugs_at_their_lines_and_passes_the_twins():
    missed, misplaced, false_alarms = [], [], []
    for case in CASES:
        pair = case.make()
        of_bug, of_twin = (
            audit.check(fn, *pair.arguments(fn), steps=pair.steps).findings
            for fn in (pair.bug, pair.twin)
        )
        missed += [case.name] * (not of_bug)
        misplaced += [case.name] * case.born.isdisjoint((x.file, x.line) for x in of_bug)
        false_alarms += [case.name] * bool(of_twin)
    print(f"of {len(CASES)}: {missed=}, {misplaced=}, {false_alarms=}")
    assert len(missed) <= 0.1 * len(CASES)
    assert len(misplaced) <= 0.2 * len(CASES)
    assert len(false_alarms) <= 1
