"""Optimizers update one group of parameters."""
