"""A model file as one `nn.Module` that maps pixels to class scores."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor, nn

from cilcore.learn.data.preprocessing import DTYPES
from cilcore.learn.data.task_sequence import Task, make_tasks
from cilcore.learn.data.views import Views, average_outputs
from cilcore.learn.inference.requirements import get_backbone_weights, get_tensors
from cilcore.learn.kernels.cpu_layers import HAS_NATIVE_BF16
from cilcore.learn.method.base import Architecture
from cilcore.learn.method.state import MethodState
from cilcore.learn.method.timm_weights import override_weights
from cilcore.learn.runtime.execution_slot import use_thread_count
from cilcore.learn.training import predictors
from cilcore.learn.training.frozen_features import build_backbone
from cilcore.results.model_file import PREDICTOR_PREFIX, WEIGHTS_PREFIX, ModelCard, ModelFile
from cilcore.spec.recipe import ComponentConfig, Prediction
from cilcore.upgrades.model_files import requires_stored_precision

BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**21}  # On a CPU, a small batch fits in the cache.
BATCH_SIZE_RANGE = range(8, 257)
MAX_WORKERS = {"cpu": 64, "cuda": 8}


def get_network_config(card: ModelCard) -> ComponentConfig:
    """Return the network to build. A fine-tuned timm network loads every weight from the file, so it is not
    pretrained.
    """
    if card.network.kind == "timm" and not card.needs_backbone:
        return card.network.model_copy(update={"pretrained": False})
    return card.network


def build_tasks(card: ModelCard) -> list[Task]:
    class_ranges = [range(start, stop) for _, start, stop in card.tasks]
    run_task_count = len(card.tasks) - len(card.steps[1:])  # Each step after the run added one task.
    return make_tasks(class_ranges, card.tasks[-1][0], card.names, run_task_count) if card.tasks else []


def select_precision(device: torch.device, card: ModelCard) -> str:
    """Return `card.precision`, or fp32 if `device` would emulate bf16, which is many times slower.

    A file of format 1 always uses `card.precision`, so that its outputs do not change.
    """
    is_native = torch.cuda.get_device_capability(device)[0] >= 8 if device.type == "cuda" else HAS_NATIVE_BF16
    return card.precision if is_native or requires_stored_precision(card.format) else "fp32"


class Classifier(nn.Module):
    """Preprocessing, network and corrector in one module, used for both prediction and ONNX export."""

    scale: Tensor
    shift: Tensor
    mask: Tensor

    def __init__(self, file: ModelFile, device: torch.device, precision: str) -> None:
        super().__init__()
        card = file.card
        network = get_network_config(file.card)
        self._card = card
        self._device = device
        self._dtype = DTYPES[precision]
        with override_weights(get_backbone_weights(file)):
            self.backbone = build_backbone(network, card.shape).to(device) if network.is_frozen else None
            shape = (1, 1, self.backbone.feature_count) if self.backbone else card.shape
            state = MethodState(
                Architecture.from_network(network, shape, len(card.labels), card.head, card.method), device
            )
            state.grow(build_tasks(card))
            state.load_weights(get_tensors(WEIGHTS_PREFIX, file))
        self.method = state.method
        self.views = Views(card.prediction or Prediction(), card.shape).to(device)
        self._predict = predictors.from_tensors(card.corrector, get_tensors(PREDICTOR_PREFIX, file, device))
        for name in ("scale", "shift", "mask"):
            self.register_buffer(name, torch.tensor(file.arrays[name], device=device))
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        """Map uint8 `pixels` of shape (N, height, width, channels) to one score per label of the card."""
        features, logits = average_outputs(self._compute_outputs(view(pixels)) for view in self.views.list_transforms())
        return self._predict(features, logits)

    def _compute_outputs(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        inputs = (pixels.float() * self.scale + self.shift).to(self._dtype).permute(0, 3, 1, 2)
        features, logits = self.method(self.backbone(inputs)[0][:, :, None, None] if self.backbone else inputs)
        return features, logits + self.mask

    def compute_scores(self, image_count: int, read_pixels: Callable[[Sequence[int]], np.ndarray]) -> np.ndarray:
        """Return the scores of `image_count` images. `read_pixels` returns the pixels of the images at given indices.

        Each thread decodes and scores whole batches, which uses the cores better than intra-op parallelism does.
        """
        batch_size = self._compute_batch_size()
        batches = [range(start, min(start + batch_size, image_count)) for start in range(0, image_count, batch_size)]
        thread_count = torch.get_num_threads()
        worker_count = max(1, min(thread_count, len(batches), MAX_WORKERS[self._device.type]))

        def score_batch(batch: range) -> np.ndarray:
            # Triton launches its kernels on the thread's current GPU, not on the device of their tensors.
            with torch.no_grad(), use_thread_count(thread_count // worker_count), torch.cuda.device_of(self.mask):
                return self(torch.from_numpy(read_pixels(batch)).to(self._device)).float().cpu().numpy()

        executor = ThreadPoolExecutor(worker_count, "predict")
        try:
            batch_scores = (executor.map if worker_count > 1 else map)(score_batch, batches)
            return np.concatenate([np.empty((0, len(self._card.labels)), np.float32), *batch_scores])
        finally:
            executor.shutdown(cancel_futures=True)

    def _compute_batch_size(self) -> int:
        card = self._card
        if card.method and card.learning:  # A method's outputs may depend on the other images in the batch.
            return card.learning.recipe.training.batch_size
        body = (self.backbone or self.method).body
        input_size = getattr(body, "size", None) if card.network.kind in ("timm", "clip") else None
        batch_size = BATCH_PIXELS[self._device.type] // math.prod(input_size or card.shape[:2])
        return min(max(batch_size, BATCH_SIZE_RANGE[0]), BATCH_SIZE_RANGE[-1])
