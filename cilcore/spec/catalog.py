"""The catalog of components. The planner reads their manifest entries, and never imports their code."""

import json
import re
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import Annotated, Any, Literal

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from pydantic import AfterValidator, BaseModel, ConfigDict

from cilcore.errors import InvalidInput
from cilcore.jsontypes import Json
from cilcore.spec import limits
from cilcore.spec.composed_methods import MethodDefaults, load_composed_methods
from cilcore.spec.expressions import list_variables
from cilcore.spec.fields import normalize_numbers, suggest_name
from cilcore.spec.network_sizes import PROBE_SHAPE, NetworkSize, Shape, estimate_pretrained_size
from cilcore.spec.recipe import FLAT_SECTIONS, ComponentConfig, Recipe

ENGINE = "engine@2"
"""The engine's version tag. Increment it whenever the engine's numerical results change."""

PRECISION_VERSIONS = {"cuda-fp32": 2}
"""Versions by device and precision (default 1). Increment one if results change for that combination only."""

MAX_OPTION_MAGNITUDE = 1e30  # Close to the maximum of float32.

Role = Literal[
    "method",
    "network",
    "augmentation",
    "optimizer",
    "schedule",
    "selector",
    "loss",
    "corrector",
    "generator",
    "metric",
    "head",
    "replay",
    "rebalance",
    "scenario",
]


def _validate_expression(expression: str) -> str:
    list_variables(expression)
    return expression


Expression = Annotated[str, AfterValidator(_validate_expression)]


def _validate_citation(entry: str) -> str:
    if not re.fullmatch(r"\s*@[A-Za-z]+\{[\w:./-]+,.*\}\s*", entry, re.DOTALL) or entry.count("{") != entry.count("}"):
        raise ValueError("should be one BibTeX entry with balanced braces, such as @article{key, title = {...}}")
    return entry


class CatalogEntry(BaseModel):
    """A component's metadata. The fields after `options` are keyword arguments of its decorator."""

    model_config = ConfigDict(frozen=True)

    role: Role
    kind: str
    version: str
    summary: str
    options: Json
    """JSON Schema of the component's options."""
    display_name: str | None = None
    """A plug-in's name in tables and figures."""
    citation: Annotated[str, AfterValidator(_validate_citation)] | None = None
    """The BibTeX entry that exports cite for a plug-in."""
    needs_exemplars: bool = False
    needs_teacher: bool = False
    """The loss or method receives the network as it was after the previous task."""
    skips_first_task: bool = False
    """The loss or method trains task 0 with plain cross-entropy, so its arms share the base stage."""
    needs_logits: bool = False
    """The loss receives the logits that were stored with each exemplar."""
    records_logits: bool = False
    """The stored logits come from a training step, not from the end of the exemplar's task."""
    masks_unseen: bool = False
    """The loss masks unseen and unscored classes, regardless of `training.mask_unseen`."""
    masks_absent: Literal["old", "all"] | None = None
    """The loss or method masks the old classes, or all classes, that have no images in the training set."""
    needs_training: bool = False
    """The corrector or method fits no classifier of its own, so it requires a trained head."""
    needs_linear_head: bool = False
    normalizes_rows: bool = False
    """The head's logits do not depend on the norms of its rows."""
    needs_images: bool = False
    """The method runs the network on images, so it overrides `network.frozen`, which caches features."""
    needs_vit: bool = False
    """The method needs images and a timm vision transformer."""
    refuses_restart: bool = False
    """The method rejects `training.incremental.restart`, which would discard its state for the old classes."""
    needs_task_count: bool = False
    """The method reads the number of tasks, so the key of its base stage includes it."""
    needs_class_names: bool = False
    """The method reads the class names, so the dataset must have them and the stage keys include them."""
    needs_text_encoder: bool = False
    """The method needs a network that is registered with `has_text_encoder`."""
    has_text_encoder: bool = False
    grows_features: bool = False
    """The method's feature count increases with each task."""
    requires: dict[Expression, str] | None = None
    """Conditions on the arm's fields that submission checks, each with its reason."""
    passes: Expression | None = None
    """The method's cost for one training image of a task, in forward passes of the network."""
    extra_values: Expression | None = None
    """A lower bound on the number of values that the method stores after a task, besides one network."""
    extra_epochs: Expression | None = None
    """The number of epochs that the method trains on a task's images in addition to the spec's."""
    repeats_classes: bool = False
    """The scenario's tasks may have training images of old classes."""
    task_images: Expression | None = None
    """The scenario's estimate of the number of training images in a task."""
    network_defaults: Json | None = None
    """The method's defaults for network options. They apply to any network that has the option."""
    mixes: bool = False
    """The augmentation blends the images of a batch, and their labels."""
    per_task: bool = False
    """One generator covers all classes of a task, not a single class."""
    normalizes_itself: bool = False
    """The network takes pixels in [0, 1]."""
    needs_tasks: bool = False
    """The metric also receives the classes of each scored task."""
    lower_is_better: bool = False
    """A lower value of the metric is better."""
    part_of_engine: bool = False
    """The component is versioned by `ENGINE`: every catalog contains it, and no key includes its version."""
    overrides: Json | None = None
    """The spec fields that the method sets."""
    search: Json | None = None
    """The method's default search space."""
    kept_values: list[list[str]] | None = None
    """Shapes of the corrector's large tensors. Each dimension is an option's name, `features` or `classes`."""
    size: NetworkSize | None = None
    stage_count: int = 0
    """The measured number of a network's stages, whose feature maps a method can request."""

    @property
    def tag(self) -> str:
        return f"{self.role}:{self.kind}@{self.version}"


@cache
def load_builtin_entries() -> list[CatalogEntry]:
    manifest = files("cilcore.spec").joinpath("manifest.json").read_bytes()
    return [CatalogEntry.model_validate(entry) for entry in json.loads(manifest)]


@cache
def _load_block_counts() -> dict[str, int]:
    rows = map(str.split, files("cilcore.spec").joinpath("vit_depths.txt").read_text(encoding="utf-8").splitlines())
    return {architecture: int(depth) for architecture, depth in rows}


def get_components(recipe: Recipe) -> dict[str, tuple[Role, ComponentConfig]]:
    """Return the role and config of every component of `recipe`, by dotted field."""
    training = recipe.training
    method = recipe.method_class
    rebalance = recipe.rebalance
    return {
        **({"method": ("method", method)} if method else {}),
        "scenario": ("scenario", recipe.scenario.component),
        "network": ("network", recipe.network),
        "head": ("head", ComponentConfig.from_value(recipe.head)),
        "training.augment": ("augmentation", training.augment),
        "training.optimizer": ("optimizer", training.optimizer),
        "training.base.schedule": ("schedule", training.base.schedule),
        "training.incremental.schedule": ("schedule", training.incremental.schedule),
        "selector": ("selector", recipe.selector),
        **({"rebalance": ("rebalance", rebalance.component)} if rebalance and rebalance.kind else {}),
        "replay": ("replay", recipe.replay.component),
        "loss": ("loss", recipe.loss),
        "corrector": ("corrector", recipe.corrector),
        **({"generator": ("generator", recipe.generator)} if recipe.generator else {}),
        **{f"metrics.{index}": ("metric", metric) for index, metric in enumerate(recipe.metrics)},
    }


class Catalog:
    """The available components, by role and kind.

    Args:
        entries: The components. Those that are part of the engine are always added.
        engine: The engine's version tag.
        precision_versions: Versions by device and precision, as in `PRECISION_VERSIONS`.
    """

    def __init__(
        self,
        entries: Iterable[CatalogEntry],
        engine: str = ENGINE,
        precision_versions: dict[str, int] = PRECISION_VERSIONS,
    ) -> None:
        engine_entries = (entry for entry in load_builtin_entries() if entry.part_of_engine)
        self.entries = {(entry.role, entry.kind): entry for entry in (*engine_entries, *entries)}
        self.engine = engine
        self.precision_versions = precision_versions

    def get_precision_tag(self, device: str, precision: str) -> str:
        version = self.precision_versions.get(f"{device}-{precision}")
        return f"precision:{device}-{precision}" + (f"@{version}" if version else "")

    @classmethod
    def with_plugins(cls, plugins: Iterable[CatalogEntry] = ()) -> Catalog:
        return cls([*plugins, *load_builtin_entries()])

    def get_used_entries(self, recipes: Iterable[Recipe]) -> list[CatalogEntry]:
        used_entries = (
            self.get_entry(role, component) for recipe in recipes for role, component in get_components(recipe).values()
        )
        return list({entry.tag: entry for entry in used_entries}.values())

    def list_kinds(self, role: Role) -> list[str]:
        """Return every valid kind of `role`. For `method`, this includes the composed methods."""
        registered = [kind for entry_role, kind in self.entries if entry_role == role]
        return [*load_composed_methods(), *registered] if role == "method" else registered

    def get_entry(self, role: Role, component: ComponentConfig, field: str = "") -> CatalogEntry:
        """Return the entry of `component`.

        Args:
            role: The component's role.
            component: The component's kind and options.
            field: The dotted field to name in the error. Defaults to `role`.

        Raises:
            InvalidInput: The catalog has no such kind.
        """
        if entry := self.entries.get((role, component.kind)):
            return entry
        hint = suggest_name(component.kind, self.list_kinds(role))
        raise InvalidInput(field or role, f"unknown {role} {component.kind[:100]!r}; {hint}")

    def get_method_defaults(self, method: ComponentConfig | None) -> MethodDefaults:
        """Return the overrides and the search space of a composed, built-in or plug-in `method`."""
        if method is None:
            return MethodDefaults()
        if (composed := load_composed_methods().get(method.kind)) is None:
            entry = self.get_entry("method", method)
            return MethodDefaults(**entry.model_dump(include=set(MethodDefaults.model_fields), exclude_none=True))
        if option := next(iter(method.options), None):
            message = f"{method.kind} has no options; set those of its components, such as `loss` or `selector`"
            raise InvalidInput(f"method.{option[:100]}", message)
        return composed

    def needs_images(self, method: ComponentConfig | None) -> bool:
        entry = self.entries.get(("method", method.kind)) if method else None
        return entry is not None and (entry.needs_images or entry.needs_vit)

    def has_trait(self, recipe: Recipe, trait: str) -> bool:
        """Return whether any component of `recipe` is registered with the flag `trait`."""
        return any(getattr(self.get_entry(*component), trait) for component in get_components(recipe).values())

    def get_block_count(self, network: ComponentConfig) -> int | None:
        """Return the number of blocks of a vision transformer, or None for another network."""
        architecture = str(network.options.get("name")).removeprefix("timm/").partition(".")[0]
        return _load_block_counts().get(architecture)

    def is_unseen_masked(self, recipe: Recipe) -> bool:
        """Return whether the logits of unseen and unscored classes are masked."""
        return recipe.training.mask_unseen or self.get_entry("loss", recipe.loss).masks_unseen

    def get_network_size(self, network: ComponentConfig, shape: Shape = PROBE_SHAPE) -> NetworkSize:
        """Return the size of the trainable part of `network`, for images of `shape`."""
        size = self.get_full_network_size(network, shape)
        return size.model_copy(update={"values": 0, "flops_per_pixel": 1}) if network.is_frozen else size

    def get_full_network_size(self, network: ComponentConfig, shape: Shape) -> NetworkSize:
        if size := estimate_pretrained_size(network, shape):
            return size
        size = self._get_measured_size("network", network).scale_to_shape(shape)
        area_fraction = network.options.get("crop", 1) ** 2 if network.kind == "resnet18" else 1
        return size.model_copy(update={"flops_per_pixel": round(size.flops_per_pixel * area_fraction)})

    def estimate_generator_size(self, generator: ComponentConfig, shape: Shape = PROBE_SHAPE) -> NetworkSize:
        """Estimate the size of `generator` by scaling the size measured at its default width."""
        size = self._get_measured_size("generator", generator).scale_to_shape(shape)
        default = self.get_entry("generator", generator).options["properties"]["width"]["default"]
        scale = (generator.options["width"] / default) ** 2
        return NetworkSize(
            values=int(size.values * scale), features=0, flops_per_pixel=int(size.flops_per_pixel * scale)
        )

    def _get_measured_size(self, role: Role, component: ComponentConfig) -> NetworkSize:
        if (size := self.get_entry(role, component).size) is None:
            raise InvalidInput(role, f"the manifest has no size for {component.kind}")
        return size

    def complete_options(self, role: Role, component: ComponentConfig, field: str) -> dict[str, Any]:
        """Return the `kind` and all options of `component`, validated and with defaults filled in.

        Raises:
            InvalidInput: The kind or an option is invalid. The error's field starts with `field`.
        """
        schema = self.get_entry(role, component, field).options
        option_schemas = schema["properties"]
        for option, value in component.options.items():
            if option not in option_schemas:
                section_fields = FLAT_SECTIONS[role].model_fields if role in FLAT_SECTIONS else ()
                hint = suggest_name(option, [*option_schemas, *section_fields])
                raise InvalidInput(f"{field}.{option}", f"unknown option of {component.kind}; {hint}")
            try:
                json.dumps(value, allow_nan=False)
            except ValueError:
                raise InvalidInput(f"{field}.{option}", f"should be a finite number, not {value!r:.40}") from None
        if error := best_match(Draft202012Validator(schema).iter_errors(component.options)):
            raise InvalidInput(".".join([field, *map(str, error.absolute_path)]), error.message[:200])
        for option, value in component.options.items():
            limit = limits.MAX_INTEGER if '"integer"' in json.dumps(option_schemas[option]) else MAX_OPTION_MAGNITUDE
            if _get_max_magnitude(value) > limit:
                raise InvalidInput(f"{field}.{option}", f"is too large; the limit is {limit:,}")
        values = {
            option: component.options.get(option, option_schema.get("default"))
            for option, option_schema in option_schemas.items()
        }
        return {"kind": component.kind, **{option: normalize_numbers(value) for option, value in values.items()}}


def _get_max_magnitude(value: Any) -> float:
    if isinstance(value, list | dict):
        return max(map(_get_max_magnitude, value.values() if isinstance(value, dict) else value), default=0)
    return abs(value) if isinstance(value, int | float) else 0
