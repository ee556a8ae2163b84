"""Persistence: the SQL store of the service, and the file store of `cil run`. Both implement `JobStore`."""
