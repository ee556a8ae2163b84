"""Reads the tables and lists that assign labels and splits to images."""
