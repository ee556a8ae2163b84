"""An experiment service for class-incremental learning."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.4.0"
__all__ = ["Client", "Experiment", "LocalResults", "__version__", "open_results", "run"]

if TYPE_CHECKING:
    from cilcore.client.experiment import Experiment
    from cilcore.client.local import LocalResults, open_results, run
    from cilcore.client.service import Client
else:
    _CLIENT_MODULES = {"Client": "service", "Experiment": "experiment"}
    _CLIENT_MODULES |= dict.fromkeys(("LocalResults", "open_results", "run"), "local")

    def __getattr__(name: str) -> object:
        """Import the client lazily, because it loads pandas, which would slow the startup of `cil` and the API."""
        if name not in _CLIENT_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"cilcore.client.{_CLIENT_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_CLIENT_MODULES]
