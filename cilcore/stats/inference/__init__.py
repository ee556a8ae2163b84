"""Hypothesis tests on the independent units (class orders or seeds) of each condition."""
