"""Scoring a network during its run, and judging the run."""
