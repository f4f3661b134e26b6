"""Runners, and the life of a run."""
