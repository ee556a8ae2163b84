"""The tensors that a run's last checkpoint also stores, so that its model can be exported without torch."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cilcore.learn.method.timm_weights import TimmModel
from cilcore.learn.plugins import registry
from cilcore.learn.training.conversion import convert_to_arrays
from cilcore.learn.training.trainer import Trainer
from cilcore.results.arrays import dump_checksummed_arrays
from cilcore.results.image_digests import TRAIN_DIGESTS, compute_image_digests
from cilcore.results.model_export import BACKBONES_DIRECTORY, SAMPLE_ID_COUNT, TRAIN_COUNTS, get_backbone_path

CALIBRATION_IMAGE_COUNT = 5000
BISECTION_STEPS = 16


def collect_export_tensors(trainer: Trainer) -> dict[str, Tensor]:
    """Return the normalization constants, the class mask, and the training images' digests and count.

    Pretrained weights that the checkpoint omits are written to the artifact store.
    """
    preprocessing = trainer.preprocessing
    model_state = trainer.model_state
    network = trainer.recipe.network
    tensors = {"scale": preprocessing.scale, "shift": preprocessing.shift, "mask": model_state.mask}
    train_indices = trainer.task_sequence.list_training_indices()
    tensors[TRAIN_DIGESTS] = torch.from_numpy(_compute_train_digests(preprocessing.dataset.directory)[train_indices])
    tensors[SAMPLE_ID_COUNT] = torch.tensor(sum(preprocessing.dataset.info.train_counts))
    if not registry.get_component("scenario", trainer.recipe.scenario.component).built_in:  # Its plan only estimates.
        task_sequence = trainer.task_sequence
        tensors[TRAIN_COUNTS] = torch.tensor(task_sequence.count_earlier_samples(len(task_sequence.tasks)))
    stores_all_weights = (
        network.kind == "timm"
        and not network.is_frozen
        and model_state.get_checkpoint_tensors().keys() >= model_state.method.state_dict().keys()
    )
    model = TimmModel.from_network(network)
    if model is None or (stores_all_weights and not trainer.recipe.training.incremental.restart):
        return tensors
    state, sha256 = model.get_weights()
    artifacts = preprocessing.dataset.artifacts
    if (path := get_backbone_path(network, sha256.hex())) not in artifacts.list_file_sizes(BACKBONES_DIRECTORY):
        artifacts.write(path, dump_checksummed_arrays(convert_to_arrays(state)))
    return tensors | {"backbone": torch.tensor(list(sha256), dtype=torch.uint8)}


@lru_cache(maxsize=8)
def _compute_train_digests(dataset_directory: Path) -> np.ndarray:
    """Hash the training images. The result can be cached because the directory is content-addressed."""
    return compute_image_digests(np.asarray(np.load(dataset_directory / "train_images.npy", mmap_mode="r")))


def serialize_notes(notes: dict[str, Tensor], predictor: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a corrector's notes plus a marker under the empty key, or {} if a note is not a dense tensor.

    A note that is also a tensor of `predictor` is stored as a reference, with the key `<note>=<tensor name>`.
    """
    if not all(isinstance(note, Tensor) and not note.is_sparse for note in notes.values()):
        return {}
    predictor_names = {id(tensor): name for name, tensor in predictor.items()}
    marker = torch.zeros(1)
    pairs = (
        (f"{name}={predictor_names[id(note)]}", marker) if id(note) in predictor_names else (name, note)
        for name, note in notes.items()
    )
    return {"": marker, **dict(pairs)}


def deserialize_notes(stored: dict[str, Tensor], predictor: dict[str, Tensor]) -> dict[str, Tensor]:
    """Invert `serialize_notes`. Return copies, because a corrector modifies its notes in place."""
    entries = ((*name.partition("="), tensor) for name, tensor in stored.items() if name)
    return {name: predictor.get(predictor_name, tensor).clone() for name, _, predictor_name, tensor in entries}


def fit_temperature(scores: Tensor, labels: Tensor, classes: range) -> float:
    """Return the softmax temperature that maximizes the likelihood of `labels`. It does not change the ranking.

    Without it, cosine scores would give nearly uniform probabilities, and distances nearly one-hot ones.
    """
    stride = 1 + len(labels) // CALIBRATION_IMAGE_COUNT
    scores = scores[::stride, classes.start : classes.stop].double()
    labels = labels[::stride] - classes.start
    gaps = (scores - scores.amax(1, keepdim=True)).nan_to_num(0, 0, -1e30)
    runner_up = gaps.topk(min(2, len(classes))).values[:, -1]
    if not 0 < (median_gap := -float(runner_up.median())) < 1e29:
        return 1.0
    gaps = (gaps / median_gap).clamp(min=-1e3)
    # One pseudo-error keeps the temperature positive for a model without errors.
    target = (gaps.gather(1, labels[:, None]).sum() - 1) / (len(labels) + 1)
    low = -8.0
    high = 8.0  # Bounds on log2 of the inverse temperature, in which the expected gap is increasing.
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        is_too_flat = ((gaps * 2**middle).softmax(1) * gaps).sum(1).mean() < target
        low, high = (middle, high) if is_too_flat else (low, middle)
    return median_gap / 2**low
