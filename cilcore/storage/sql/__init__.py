"""The SQL store, which is the service's source of truth: the schema, `queue`, `experiments` and `results`.

It imports `scheduling` and the layers below it, and never the engine.
"""
