"""Training results, and their file formats: bundles and model files.

This package imports `spec` and `upgrades`, and never torch.
"""
