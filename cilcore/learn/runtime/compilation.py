"""`torch.compile` for a training step's loss, or for a transformer block that the step repeats."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor


@functools.cache
def compile_function(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    from torch._dynamo import config

    compiled = torch.compile(function, dynamic=False)

    def call_compiled(*arguments: object) -> Tensor:
        # Each network is a recompilation of the same function, and a worker may run any number of them. Without guards
        # on hooks, the code that was compiled for one method would skip the forward hooks of another.
        with config.patch(recompile_limit=10_000, accumulated_recompile_limit=10_000, skip_nnmodule_hook_guards=False):
            return compiled(*arguments)

    return call_compiled


def find_compilation_error(run_step: Callable[[], None]) -> str | None:
    """Run a step that calls compiled functions twice. Return why it failed, or why it would compile in every step.

    No other thread may run compiled code meanwhile.
    """
    from torch._dynamo import exc, utils

    _discard_stale_compiled_code()
    try:
        run_step()
        frame_count = utils.counters["frames"]["total"]
        run_step()
    except exc.TorchDynamoException as error:
        return str(error).partition("\n")[0]
    return "the step changes between calls" if utils.counters["frames"]["total"] > frame_count else None


def _discard_stale_compiled_code() -> None:
    """Reset the compiler after a plug-in was reloaded, or it would go on reading the previous module's globals."""
    from torch._dynamo import reset, symbolic_convert

    # The compiler refers to a module through an alias in the globals of the function that it compiles.
    stale_aliases = [
        (namespace, name)
        for namespace in [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
        for name, value in list(namespace.items())
        if type(value) is ModuleType and name.startswith("__import_") and sys.modules.get(value.__name__) is not value
    ]
    if stale_aliases:
        reset()
        symbolic_convert._import_module.cache_clear()
        for namespace, name in stale_aliases:
            namespace.pop(name, None)
