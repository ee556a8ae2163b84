"""The benchmarks of `cil bench`, which produce the performance figures in the docs.

This package may import any package except `cli`.
"""
