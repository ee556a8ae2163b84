"""The exemplar memory: samples sorted by class, and within a class by the selector's ranking."""

from collections.abc import Sequence
from typing import Annotated

import torch
from torch import Generator, Tensor

from cilcore.errors import CilError
from cilcore.learn.data.images import SampleIndex
from cilcore.learn.method.outputs import Outputs
from cilcore.learn.plugins import registry
from cilcore.learn.runtime.cancellation import stop_if_cancelled
from cilcore.spec.catalog import Role
from cilcore.spec.recipe import ComponentConfig

_AUGMENTED_MARKER = object()
Augmented = Annotated[bool, _AUGMENTED_MARKER]
"""The type of a boolean option that sets whether a selector or corrector receives outputs on augmented images.

The images are augmented if the component has no option of this type.
"""


def uses_augmented_images(role: Role, config: ComponentConfig) -> bool:
    options_model = registry.get_component(role, config).options
    marked_names = (name for name, option in options_model.model_fields.items() if _AUGMENTED_MARKER in option.metadata)
    return all(getattr(options_model(**config.options), name) for name in marked_names)


def truncate_memory(memory: SampleIndex, exemplars_per_class: int) -> SampleIndex:
    """Return the first `exemplars_per_class` samples of each class."""
    return memory.take(compute_class_ranks(memory.labels) < exemplars_per_class)


def merge_memory(
    memory: SampleIndex, earlier_counts: Sequence[int], selected: SampleIndex, task_labels: Tensor
) -> SampleIndex:
    """Interleave each class's stored and newly selected exemplars, both best first.

    In every prefix of a class, the two parts are proportional to the class's image counts in `earlier_counts` and in
    `task_labels`. So after truncation each task, such as a domain, keeps its share of the memory.
    """
    selected = selected.take(selected.labels.argsort(stable=True))
    priorities = [
        (compute_class_ranks(samples.labels) + 0.5) / counts[samples.labels]
        for samples, counts in ((memory, task_labels.new_tensor(earlier_counts)), (selected, task_labels.bincount()))
    ]
    merged = (memory + selected).take(torch.cat(priorities).argsort(stable=True))
    return merged.take(merged.labels.argsort(stable=True))


def compute_class_ranks(sorted_labels: Tensor) -> Tensor:
    """Return each row's index within its class."""
    rows = torch.arange(len(sorted_labels), device=sorted_labels.device)
    return rows - torch.searchsorted(sorted_labels, sorted_labels)


def shuffle_within_classes(samples: SampleIndex, rng: Generator) -> SampleIndex:
    shuffled = samples.take(torch.randperm(samples.size, generator=rng, device=samples.labels.device))
    return shuffled.take(shuffled.labels.argsort(stable=True))


@torch.no_grad()
def select_exemplar_rows(
    selector: ComponentConfig, images: Outputs, classes: Sequence[int], exemplars_per_class: int, rng: Generator
) -> list[Tensor]:
    """Return, for each of `classes`, the rows of `images` that `selector` selects, best first."""
    rank_images = registry.bind_options("selector", selector)
    selected_rows = []
    for class_index in classes:
        stop_if_cancelled()
        rows = (images.labels == class_index).nonzero()[:, 0]
        count = min(exemplars_per_class, len(rows))
        # A domain may lack a class.
        ranking = rank_images(Outputs(*(tensor[rows] for tensor in images)), count, rng) if count else []
        top_rows = torch.as_tensor(ranking)[:count].tolist()
        if len({row for row in top_rows if type(row) is int and 0 <= row < len(rows)}) != count:
            raise CilError(f"selector {selector.kind} must return at least {count} distinct rows below {len(rows)}")
        selected_rows.append(rows[top_rows])
    return selected_rows
