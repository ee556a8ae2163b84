from cilcore.learn.parts import Predictor, Review, corrector, uncorrected


@corrector("none", needs_training=True)
def skip_correction(review: Review) -> Predictor:
    """No correction: predicts from the network's logits."""
    return uncorrected
