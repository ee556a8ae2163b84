import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from cilcore.learn.components.losses.terms import compute_masked_mean, count_old_and_new_classes
from cilcore.learn.components.options import Weight
from cilcore.learn.parts import MASKED, NEW_CLASSES, Step, loss


@loss(
    "lucir",
    version=2,
    needs_exemplars=True,
    needs_teacher=True,
    skips_first_task=True,
    requires=NEW_CLASSES | {"not method.grows_features": "the teacher's features must have the student's width"},
)
def compute_lucir_loss(step: Step, *, weight: Weight = 5.0, margin: Weight = 0.5, rivals: PositiveInt = 2) -> Tensor:
    """LUCIR: cross-entropy, cosine feature distillation, and a margin ranking loss against the hardest new classes."""
    assert step.teacher_features is not None
    old_count, new_count = count_old_and_new_classes(step)
    feature_loss = (1 - F.cosine_similarity(step.features, step.teacher_features)).mean()

    cosines = step.logits / step.scale
    hard_negatives = (
        cosines.masked_fill(step.old | (step.class_counts == 0), MASKED).topk(min(rivals, cosines.shape[1])).values
    )
    hinge = F.relu(margin - cosines.gather(1, step.labels[:, None]) + hard_negatives)
    ranking_loss = compute_masked_mean(step.old[step.labels, None] & (hard_negatives > MASKED), hinge)
    return (
        F.cross_entropy(step.logits, step.labels)
        + weight * (old_count / new_count.clamp(min=1)).sqrt() * feature_loss
        + ranking_loss
    )
