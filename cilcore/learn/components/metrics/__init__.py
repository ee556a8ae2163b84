"""Optional metrics that a spec can request. Each is computed after every task, and a run reports the last value."""
