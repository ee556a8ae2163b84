"""Experiments: creation, status, cost estimates, tuning, checkpoint retention and deletion."""
