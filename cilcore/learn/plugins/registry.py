"""The registry of components, keyed by role and kind. Built-ins and plug-ins use the same decorators."""

import functools
import importlib
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, get_args

from pydantic import BaseModel

from cilcore.errors import CilError
from cilcore.learn.plugins.options import build_options_model
from cilcore.learn.plugins.sources import Fingerprint
from cilcore.results.metrics import AVERAGE_NAMES, METRICS
from cilcore.results.records import COSTS, Run
from cilcore.spec.catalog import CatalogEntry, Role
from cilcore.spec.composed_methods import load_composed_methods
from cilcore.spec.fields import suggest_name
from cilcore.spec.recipe import FLAT_SECTIONS, ComponentConfig

ENGINE_MODULES = {"head": "cosine_head", "replay": "replay", "rebalance": "rebalancing"}
"""The module of `cilcore.learn.method` that registers a role's built-in components, if they have no package."""
PACKAGES = {role: "losses" if role == "loss" else f"{role}s" for role in get_args(Role) if role not in ENGINE_MODULES}
GENERATOR_OPTIONS = {"width", "iterations", "batch_size", "critic_steps", "seed"}


@dataclass(frozen=True)
class Component:
    code: Callable[..., Any]
    options: type[BaseModel]
    entry: CatalogEntry
    built_in: bool
    probe: dict[str, Any]
    fingerprint: Fingerprint | None = None


REGISTERED: dict[tuple[Role, str], Component] = {}


def register_component[Code: Callable[..., Any]](
    role: Role, kind: str, *, version: int = 1, probe: dict[str, Any] | None = None, **traits: Any
) -> Callable[[Code], Code]:
    """Return a decorator that registers a function or class, whose keyword-only parameters are its options.

    Args:
        role: The component's role, such as "selector".
        kind: The component's name in a spec.
        version: The declared version. A plug-in's version also includes a hash of its source.
        probe: Options for measuring a network whose defaults are not sufficient.
        **traits: Fields of `Entry`.

    Raises:
        CilError: From the decorator, if `kind` is built in, a trait is unknown, or an option is invalid.
    """

    def register_code(code: Code) -> Code:
        built_in = code.__module__.startswith("cilcore.learn.")
        options = build_options_model(kind, code)
        _validate_registration(role, kind, options, traits)
        # Release 0.2.0 treated `frozen` specially, and gave such a loss another teacher. The suffix avoids its cache.
        is_revised = "frozen" in options.model_fields or (
            role == "loss" and traits.get("needs_teacher") and not traits.get("skips_first_task")
        )
        fingerprint = None if built_in else Fingerprint(code)
        suffix = f"+{fingerprint.compute_hash()}{'.1' if is_revised else ''}" if fingerprint else ""
        entry = CatalogEntry(
            role=role,
            kind=kind,
            version=f"{version}{suffix}",
            summary=(code.__doc__ or "").strip().partition("\n")[0],
            options=options.model_json_schema(),
            **traits,
        )
        REGISTERED[role, kind] = Component(code, options, entry, built_in, probe or {}, fingerprint)
        return code

    return register_code


def _validate_registration(role: Role, kind: str, options: type[BaseModel], traits: dict[str, Any]) -> None:
    is_composed = role == "method" and kind in load_composed_methods()
    if (
        is_composed
        or (role == "metric" and kind in (*METRICS, *AVERAGE_NAMES.values(), *COSTS, *Run.model_fields))
        or ((role, kind) in REGISTERED and REGISTERED[role, kind].built_in)
    ):
        raise CilError(f"{role} {kind!r} is built in; register the plug-in under another name")
    if unknown_keyword := min(traits.keys() - CatalogEntry.model_fields.keys(), default=None):
        hint = suggest_name(unknown_keyword, CatalogEntry.model_fields)
        raise CilError(f"{role} {kind}: unknown keyword {unknown_keyword!r}; {hint}")
    # Release 0.2.0 interpreted a plain `augmented` option, so ignoring it would silently change a plug-in's results.
    if (
        role in ("selector", "corrector")
        and (augmented_field := options.model_fields.get("augmented"))
        and not augmented_field.metadata
    ):
        message = (
            "to control whether it receives augmented images, write `augmented: Augmented`; else rename the option"
        )
        raise CilError(f"{role} {kind}: {message}")
    if role in FLAT_SECTIONS and (shared := options.model_fields.keys() & FLAT_SECTIONS[role].model_fields.keys()):
        raise CilError(f"{role} {kind}: `{min(shared)}` is a field of every {role}; read it from task.recipe.{role}")
    if "kind" in options.model_fields:
        raise CilError(f"{role} {kind}: the option name `kind` is reserved for the component's name in a spec")
    if role == "generator" and (missing := GENERATOR_OPTIONS - options.model_fields.keys()):
        raise CilError(f"generator {kind} must have the options {', '.join(sorted(missing))} for training")


def update_versions() -> None:
    """Recompute the plug-ins' hashes, since the values that their code refers to may have changed."""
    for key, component in REGISTERED.items():
        if component.fingerprint:
            version = re.sub(r"\+\w+", f"+{component.fingerprint.compute_hash()}", component.entry.version)
            if version != component.entry.version:
                REGISTERED[key] = replace(component, entry=component.entry.model_copy(update={"version": version}))


@functools.cache
def load_builtins() -> None:
    for name in ENGINE_MODULES.values():
        importlib.import_module(f"cilcore.learn.method.{name}")
    for name in PACKAGES.values():
        package = importlib.import_module(f"cilcore.learn.components.{name}")
        for module in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f"{package.__name__}.{module.name}")


def get_component(role: Role, config: ComponentConfig) -> Component:
    load_builtins()
    return REGISTERED[role, config.kind]


def bind_options(role: Role, config: ComponentConfig) -> Callable[..., Any]:
    """Return the component's function or class with `config.options` validated and bound as keyword arguments."""
    component = get_component(role, config)
    return functools.partial(component.code, **dict(component.options(**config.options)))
