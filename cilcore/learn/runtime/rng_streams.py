"""The names of the engine's random streams.

`Seeds` hashes them into seeds, so changing a value changes the results of training.
"""

# Data.
RNG_STREAM_SCENARIO = "scenario"
RNG_STREAM_SUBSAMPLE = "subsample"
RNG_STREAM_LABEL_NOISE = "labels"
RNG_STREAM_EVALUATION_ORDER = "scored images"

# Initialization.
RNG_STREAM_INITIALIZE = "initialise"
RNG_STREAM_GROW = "grow"

# Training phases. SHUFFLE, AUGMENT and DROPOUT are prefixes, followed directly by the phase's seed name.
RNG_STREAM_SHUFFLE = "shuffle"
RNG_STREAM_AUGMENT = "distort"
RNG_STREAM_DROPOUT = "dropout"
RNG_STREAM_TRAINING_LOGITS = "logits"

# Replay, selection, rebalancing and correction.
RNG_STREAM_BALANCE = "balance"
RNG_STREAM_GENERATE = "generate"
RNG_STREAM_SELECT = "select"
RNG_STREAM_VALIDATION_SPLIT = "hold out"
RNG_STREAM_CORRECT = "correct"
RNG_STREAM_GENERATED_TEST_SET = "judge"

# Noise and augmentation in forward passes.
RNG_STREAM_BATCHES = "batches"
RNG_STREAM_OUTPUTS = "outputs"
RNG_STREAM_NEW_OUTPUTS = "look at new images"
RNG_STREAM_EXEMPLAR_OUTPUTS = "look at exemplars"
RNG_STREAM_VALIDATION_OUTPUTS = "look at held-out images"
RNG_STREAM_GENERATED_OUTPUTS = "look at generated"
RNG_STREAM_PSEUDO_LABELS = "label generated images"
RNG_STREAM_EVALUATE = "score"

# GAN training. GAN_SEGMENT and GAN_DROPOUT are prefixes, followed by a space and the segment's index.
RNG_STREAM_GAN_SEGMENT = "segment"
RNG_STREAM_GAN_DROPOUT = "dropout"
RNG_STREAM_GAN_INHERIT = "inherit"
RNG_STREAM_GAN_PREVIEW = "samples"
