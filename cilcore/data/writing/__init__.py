"""Writes a reader's samples as the arrays of a stored dataset.

Imports the rest of `data`, except `readers` and `decode`.
"""
