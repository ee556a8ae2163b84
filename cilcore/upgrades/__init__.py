"""Converters for the formats that earlier releases stored.

They work on plain JSON and import nothing from `spec`, so a change to the current models cannot change their output.
"""
