"""Scheduling policy: the `JobStore` interface, tuning and sequential stopping, stage readiness and checkpoint
retention.

The policy functions do no I/O; both job stores apply their results. It imports `stats` and the layers below it.
"""
