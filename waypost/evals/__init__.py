"""Evals: run cases against an agent in a scratch database, score them, and compare with a baseline."""

from waypost.evals.cases import Case
from waypost.evals.checks import Outcome
from waypost.evals.comparison import Comparison
from waypost.evals.evaluation import aevaluate, evaluate
from waypost.evals.experiments import upload
from waypost.evals.files import append_case, load_cases
from waypost.evals.recording import case_from_run
from waypost.evals.reports import Check, Report, Trial

__all__ = [
    "Case",
    "Check",
    "Comparison",
    "Outcome",
    "Report",
    "Trial",
    "aevaluate",
    "append_case",
    "case_from_run",
    "evaluate",
    "load_cases",
    "upload",
]
