"""Precomputed features of a frozen network, used instead of images. They are cached per class for all workers."""

import io
import time
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cilcore.data.derived import get_features_path
from cilcore.file_lease import POLL_SECONDS, FileLease
from cilcore.hardware import count_cpu_cores
from cilcore.learn.data.dataset import DeviceDataset
from cilcore.learn.data.images import ImageSource
from cilcore.learn.data.preprocessing import Preprocessing
from cilcore.learn.method.base import Architecture, Method
from cilcore.learn.method.timm_weights import TimmModel
from cilcore.learn.plugins import registry
from cilcore.learn.runtime.execution_slot import ExecutionSlot, use_thread_count
from cilcore.learn.runtime.flops import count_flops
from cilcore.scheduling.jobs import StepCallback
from cilcore.spec.catalog import ENGINE
from cilcore.spec.clip_models import CLIP_MODELS
from cilcore.spec.network_sizes import Shape
from cilcore.spec.planning.keys import compute_digest
from cilcore.spec.planning.stages import StageConfig
from cilcore.spec.recipe import ComponentConfig, Noise

BATCH_SIZES = {"cpu": 8, "cuda": 128}  # On a CPU, a small batch stays in the cache.
MAX_THREADS = 8


class ModelCosts(NamedTuple):
    parameters: int
    bytes: int
    flops: int
    """Of a forward pass on one image."""


@dataclass(frozen=True, kw_only=True)
class _DeferredSource(ImageSource):
    """A source whose `pixels` only give the shape. The rows come from `load_source`, which the first read calls."""

    load_source: Callable[[], ImageSource]

    def gather_pixels(self, indices: Tensor) -> Tensor:
        return self.load_source().gather_pixels(indices)


class FrozenFeatures(Preprocessing):
    """Provides 1x1 images whose channels are the features. Only the rows of `classes` are computed."""

    def __init__(
        self,
        dataset: DeviceDataset,
        config: StageConfig,
        classes: list[int],
        slot: ExecutionSlot,
        on_step: StepCallback,
    ) -> None:
        super().__init__(dataset, config)
        self._classes = classes
        self._slot = slot
        self._on_step = on_step
        self._pretrained_model = TimmModel.from_network(config.recipe.network)
        self._sources: dict[tuple[str, Noise | None], ImageSource] = {}

    def measure_network(self) -> ModelCosts:
        """Return the costs of the frozen network, without loading its weights."""
        network = self.config.recipe.network
        if network.kind == "clip":
            entry = CLIP_MODELS[network.options["name"]]
            return ModelCosts(entry.value_count, 4 * entry.value_count, 10**6 * entry.megaflops)
        return measure_timm_network(network.options["name"], network.options["size"], self.config.shape)

    def _build_source(self, split: str, noise: Noise | None, is_training: bool) -> ImageSource:
        recipe = self.config.recipe
        phase = recipe.training.base if self.config.kind == "base" else recipe.training.incremental
        if is_training and recipe.method and not phase.epochs:
            # A method that does not train may never read a training image.
            row = self.scale.new_zeros(1, 1, 1, self._network.feature_count)
            placeholder = row.expand(sum(self.dataset.info.train_counts), -1, -1, -1)
            load_source = partial(self._load_source, split, noise)
            return _DeferredSource(placeholder, self.scale.new_ones(1), load_source=load_source)
        return self._load_source(split, noise)

    def _load_source(self, split: str, noise: Noise | None) -> ImageSource:
        if (split, noise) not in self._sources:
            images = super()._build_source(split, noise, is_training=False)
            device = self.dataset.device
            network = self.config.recipe.network
            compute = self.config.compute
            tag = registry.get_component("network", network).entry.tag
            noise_fields = noise and noise.model_dump(exclude={"redraw", "on_test"})
            versions = self._slot.describe_environment(self.config)["versions"]
            libraries = versions["torch"], versions.get("timm") or versions.get("open_clip")
            cache_key = compute_digest(
                ENGINE, tag, network.model_dump(), compute.device, compute.precision, noise_fields, libraries
            )
            indices_by_class = self.dataset.get_class_indices("test")[split == "test"]
            try:
                features_by_class = {
                    class_index: self._get_class_features(
                        cache_key, split, class_index, images, indices_by_class[class_index]
                    )
                    for class_index in self._classes
                }
            finally:
                self._slot.preparation_progress = None
            features = np.zeros((len(images.pixels), 1, 1, features_by_class[self._classes[0]].shape[1]), np.float32)
            for class_index, rows in features_by_class.items():
                features[indices_by_class[class_index], 0, 0] = rows
            self._sources[split, noise] = ImageSource(torch.from_numpy(features).to(device), self.scale.new_ones(1))
        return self._sources[split, noise]

    def _get_class_features(
        self, cache_key: str, split: str, class_index: int, images: ImageSource, indices: np.ndarray
    ) -> np.ndarray:
        """Read a class's features from the artifact store, or compute and store them."""
        path = get_features_path(self.dataset.info.hash, cache_key, f"{split}-{class_index}")
        while (rows := self._read_cached_features(cache_key, path)) is None:
            completed_count = self._classes.index(class_index)
            self._slot.preparation_progress = f"Computing {split} features", completed_count, len(self._classes)
            # Poll instead of blocking: the lease holder may be waiting for a device lock writer that waits for us.
            if not (lease := FileLease(self.dataset.directory.parent / f".{cache_key}.lease")).try_acquire():
                time.sleep(POLL_SECONDS)
                self._on_step(0)
                continue
            with lease:
                if (rows := self._read_cached_features(cache_key, path)) is None:
                    start_time = time.monotonic()
                    rows = np.concatenate(list(self._compute_features(images, indices)))
                    self._slot.on_features(len(rows), time.monotonic() - start_time)
                    file = io.BytesIO()
                    sha256 = self._pretrained_model.get_weights().sha256 if self._pretrained_model else b""
                    np.savez(file, features=rows, weights_hash=np.frombuffer(sha256, np.uint8))
                    self.dataset.artifacts.write(path, file.getvalue())
                return rows
        return rows

    def _read_cached_features(self, cache_key: str, path: str) -> np.ndarray | None:
        """Return None if the file is missing or corrupt."""
        try:
            with np.load(io.BytesIO(self.dataset.artifacts.read(path) or b"")) as stored:
                rows = stored["features"]
                recorded_hash = stored["weights_hash"].tobytes()
        except EOFError, KeyError, ValueError, zipfile.BadZipFile:
            return None
        if self._pretrained_model:
            hint = f"remove {get_features_path(self.dataset.info.hash, cache_key, '*')} from the artifact store"
            self._pretrained_model.validate_hash(recorded_hash, "the cache of frozen features", hint)
        return rows

    @cached_property
    def _network(self) -> Method:
        return build_backbone(self.config.recipe.network, self.config.shape).to(self.dataset.device)

    def _compute_features(self, images: ImageSource, indices: np.ndarray) -> Iterator[np.ndarray]:
        """Use all cores, since other slots are waiting. Each batch uses one thread: sums depend on the thread count."""
        device = self.dataset.device
        network = self._network

        def compute_batch_features(inputs: Tensor) -> np.ndarray:
            with torch.no_grad(), use_thread_count(1):
                return network(inputs)[0].cpu().numpy()

        executor = ThreadPoolExecutor(min(count_cpu_cores(), MAX_THREADS), "features")
        try:
            rng = torch.Generator(device)
            all_indices = torch.from_numpy(indices).to(device)
            if device.type == "cpu":
                batches = all_indices.split(BATCH_SIZES["cpu"])
                features = executor.map(lambda batch: compute_batch_features(images.read(batch, rng)[0]), batches)
            else:  # GPU work must stay on this thread, which has the slot's CUDA stream.
                chunks = images.read_chunks(all_indices, BATCH_SIZES[device.type], rng)
                features = (compute_batch_features(inputs) for inputs, _ in chunks)
            for rows in features:
                yield rows
                self._on_step(0)
        finally:
            executor.shutdown(cancel_futures=True)


def build_backbone(network: ComponentConfig, shape: Shape) -> Method:
    return Architecture(network, shape, classes=1).build_method(seed=0).eval()


@cache
def measure_timm_network(name: str, size: int | None, shape: Shape) -> ModelCosts:
    body = build_backbone(ComponentConfig(kind="timm", name=name, size=size, pretrained=False), shape).body
    return ModelCosts(
        sum(parameter.numel() for parameter in body.parameters()),
        sum(tensor.nbytes for tensor in (*body.parameters(), *body.buffers())),
        count_flops(body, torch.zeros(1, shape[2], *shape[:2])),
    )
