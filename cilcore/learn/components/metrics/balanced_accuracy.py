from cilcore.learn.parts import Outputs, metric


@metric("balanced_accuracy")
def compute_balanced_accuracy(scored: Outputs) -> float:
    """Mean per-class accuracy, which weights rare and common classes equally."""
    is_correct = (scored.logits.argmax(1) == scored.labels).double()
    return scored.class_means(is_correct)[scored.labels.unique()].mean().item()
