"""Store the results of jobs, and read them as runs, columns and bundles."""
