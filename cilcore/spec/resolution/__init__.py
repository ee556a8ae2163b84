"""Resolve a spec into a study: merge its layers, expand its conditions and arms, and validate them.

This package imports the rest of `spec`, except `planning`.
"""
