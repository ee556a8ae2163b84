"""Expand a study into runs and shared stages, and compute their keys.

This package imports the spec's models, and never `resolution`.
"""
