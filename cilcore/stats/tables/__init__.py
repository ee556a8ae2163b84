"""Parsing of external result tables for `cil compare`."""
