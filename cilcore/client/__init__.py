"""The Python client: `from cilcore import Client, run`. The CLI also uses its connection and progress bar.

It may import any package except `cli` and `benchmarks`.
"""
