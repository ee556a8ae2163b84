"""Evaluate a component's `requires` and `passes` expressions on a recipe."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from cilcore.errors import InvalidInput
from cilcore.spec.catalog import Catalog, CatalogEntry, get_components
from cilcore.spec.expressions import evaluate_expression, list_variables
from cilcore.spec.network_sizes import Shape
from cilcore.spec.recipe import Recipe
from cilcore.spec.timm_limitations import LIMITATIONS, has_limitation

DISJOINT_CLASSES = {"not scenario.repeats_classes": "it learns each class once, in the task that introduces it"}
"""The `requires` of a component that would ignore or misuse a later task's images of an old class."""
NEW_CLASSES = {"scenario.adds_classes": "it sets each task's new classes against the old ones"}
"""The `requires` of a component that needs at least one new class in every task."""
CLASS_COVARIANCES = "classes * network.feature_count * network.feature_count"
"""The `extra_values` of a method that stores a covariance matrix for each class."""


class RecipeVariables:
    """The variables of an expression: a recipe's dotted fields, and its components' options and traits.

    A component or section evaluates to its kind. A name that this recipe lacks, such as an option of another kind,
    evaluates to None.
    """

    def __init__(self, recipe: Recipe, catalog: Catalog, shape: Shape) -> None:
        self._recipe = recipe
        self._catalog = catalog
        self._shape = shape
        self._components = get_components(recipe)

    def get_value(self, name: str) -> Any:
        field, _, attribute = name.rpartition(".")
        if name == "network.feature_count":
            return self._catalog.get_network_size(self._recipe.network, self._shape).features
        if name == "network.value_count":
            return self._catalog.get_network_size(self._recipe.network, self._shape).values
        if name == "network.block_count":
            return self._catalog.get_block_count(self._recipe.network)
        if name == "scenario.adds_classes":
            return self._recipe.scenario.adds_classes
        if field == "network" and attribute in LIMITATIONS:
            return has_limitation(self._recipe.network, attribute)
        if field in self._components and attribute in CatalogEntry.model_fields and self._get_field(name) is None:
            return getattr(self._catalog.get_entry(*self._components[field]), attribute)
        value = self._get_field(name)
        return getattr(value, "kind", value)

    def _get_field(self, name: str) -> Any:
        value: Any = self._recipe
        for part in name.split("."):
            value = dict(value).get(part) if isinstance(value, BaseModel | dict) else None
        return value

    def evaluate(
        self, expression: str, entry: CatalogEntry, convert: Callable[[Any], Any] = bool, **variables: int
    ) -> Any:
        try:
            return convert(
                evaluate_expression(
                    expression, lambda name: variables[name] if name in variables else self.get_value(name)
                )
            )
        except (TypeError, ValueError, ArithmeticError) as error:
            raise InvalidInput(entry.role, f"{entry.kind} declares `{expression}`, which fails: {error}") from None

    def check_requirements(self) -> None:
        """Raise `InvalidInput` for the first unmet condition. Its field is the condition's first variable."""
        for component_field, (role, component) in self._components.items():
            entry = self._catalog.get_entry(role, component)
            for condition, reason in (entry.requires or {}).items():
                if not self.evaluate(condition, entry):
                    names = list_variables(condition)
                    values = ", ".join(f"{name} is {self.get_value(name)!r:.60}" for name in names)
                    field = names[0] if names else component_field
                    if self._get_field(field) is None:  # A trait or a measurement is not a field of the spec.
                        field = field.rpartition(".")[0] or field
                    raise InvalidInput(field, f"{entry.kind} requires `{condition}`, but {values}: {reason}")
