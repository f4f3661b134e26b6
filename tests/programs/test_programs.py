"""A few generated programs under faults. `make soak` runs a thousand."""

import pytest

from tests.programs.trial import Trial, report, run


@pytest.mark.parametrize("number", range(5))
def test_a_generated_program_keeps_the_rules_under_faults(back_end, number, db, tmp_path):
    trial = Trial(2 * number + (back_end == "postgres"))
    verdict = run(trial, db, tmp_path)
    assert not verdict.violations, report(trial, back_end, verdict, tmp_path)
    assert verdict.faults
