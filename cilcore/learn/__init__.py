"""The training engine, and the only package that imports torch. Its public modules are `parts` and `model`.

It imports `spec`, `results`, `data` and `scheduling`, and no database, queue or HTTP code.
"""
