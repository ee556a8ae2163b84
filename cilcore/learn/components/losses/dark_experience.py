from torch import Tensor

from cilcore.learn.components.losses.terms import compute_masked_mean, compute_new_and_replay_losses
from cilcore.learn.components.options import Weight
from cilcore.learn.parts import MASKED, Step, loss


@loss("dark_experience", needs_exemplars=True, needs_logits=True, skips_first_task=True)
def compute_dark_experience_loss(step: Step, *, alpha: Weight = 0.1, beta: Weight = 0.5) -> Tensor:
    """Adds the exemplars' squared error to their end-of-task logits (alpha) and their cross-entropy (beta)."""
    is_replayed = step.old[step.labels] & (step.stored_logits != 0).any(1)  # A new image may have an old class.
    new_loss, replay_loss = compute_new_and_replay_losses(step, is_replayed)
    has_stored_logit = is_replayed[:, None] & (step.stored_logits > MASKED / 2)
    return (
        new_loss
        + alpha * compute_masked_mean(has_stored_logit, (step.logits - step.stored_logits).square())
        + beta * replay_loss
    )


@loss("online_dark_experience", needs_exemplars=True, needs_logits=True, records_logits=True)
def compute_online_dark_experience_loss(step: Step, *, alpha: Weight = 0.1, beta: Weight = 0.5) -> Tensor:
    """DER++ as published: each exemplar's target logits are recorded at a random training step of its task."""
    return compute_dark_experience_loss(step, alpha=alpha, beta=beta)
