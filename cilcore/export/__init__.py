"""Exports results as CSV, JSON, tables, figures and image grids.

Imports `stats`, `data` and lower layers.
"""
