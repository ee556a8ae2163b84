"""Code that the service's processes share: the broker, tokens, logging and the supervisor of `cil up`.

This package imports `storage` and the layers below it, and never the engine.
"""
