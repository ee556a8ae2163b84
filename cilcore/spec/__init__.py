"""The spec's models, and the catalog of the components and datasets that a spec may name.

This package imports only the top-level modules, and never a component's code.
"""
