"""The job queue: reconciliation, priorities and fair sharing, leases, and the worker registry with its throughput."""
