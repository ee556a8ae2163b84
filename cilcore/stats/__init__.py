"""Summary statistics, hypothesis tests and the verdict of a study.

`results_reader` is the entry point: it takes a query from `queries` and returns a model from `responses`. `inference`
implements the tests, `verdict` formats their outcome, and `tables` parses external result tables.

This package imports `spec` and `results`, and has no database, queue or HTTP code.
"""
