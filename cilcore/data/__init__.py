"""Dataset import: `readers` parses a source, `writing` stores the arrays, and `decode` combines both.

Imports `spec`, and never torch.
"""
