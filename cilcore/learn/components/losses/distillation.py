import torch.nn.functional as F
from torch import Tensor

from cilcore.learn.components.losses.terms import compute_distillation_term, count_old_and_new_classes
from cilcore.learn.components.options import Temperature, Weight
from cilcore.learn.parts import Step, loss


@loss(
    "distillation",
    needs_teacher=True,
    skips_first_task=True,
    requires={
        "scenario.adds_classes or not loss.by_class_share": "without new classes, the cross-entropy has no weight"
    },
)
def compute_distillation_loss(
    step: Step, *, weight: Weight = 1.0, temperature: Temperature = 2.0, by_class_share: bool = False
) -> Tensor:
    """Cross-entropy over all classes plus distillation over the old ones, optionally weighted by class fractions."""
    cross_entropy = F.cross_entropy(step.logits, step.labels)
    distillation = weight * compute_distillation_term(step, temperature)
    old_count, new_count = count_old_and_new_classes(step)
    return (
        (new_count * cross_entropy + old_count * distillation) / (old_count + new_count).clamp(min=1)
        if by_class_share
        else cross_entropy + distillation
    )
